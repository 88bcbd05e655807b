attnc_mlir_library(attnc_jit JitCompiler.cpp Lowering.cpp)
target_link_libraries(attnc_jit PUBLIC
  attnc_import attnc_passes attnc_cpu_codegen attnc_cuda_codegen MLIRParser)
