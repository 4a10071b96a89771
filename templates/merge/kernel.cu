${include(key.running and "merge/running.cu" or "merge/parts.cu")}
