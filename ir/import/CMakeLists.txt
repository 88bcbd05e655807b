attnc_mlir_library(attnc_import
  ExpressionAnalysis.cpp ImportExpression.cpp ImportFloatOps.cpp ImportVariant.cpp
  ProgramBuilder.cpp)
target_link_libraries(attnc_import
  PUBLIC attnc_dialects attnc_kernel)
