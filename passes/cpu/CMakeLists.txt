attnc_mlir_library(attnc_cpu_passes
  ExpandIntegers.cpp ExpandMath.cpp FuseElementwise.cpp LegalizeFloat16.cpp MarkSkippableMatmuls.cpp
  PromoteMatmulOperands.cpp TransposeMaskReductions.cpp VectorEmitter.cpp)
target_link_libraries(attnc_cpu_passes
  PUBLIC attnc_pass_utils MLIRArithTransforms MLIRLLVMDialect MLIRVectorDialect LLVMCore)

add_subdirectory(vectorize)
