${include("basics.cu")}

${include("merge/merge.cu")}
