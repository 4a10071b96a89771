${include("common/basics.cu")}

${include("common/merge.cu")}
