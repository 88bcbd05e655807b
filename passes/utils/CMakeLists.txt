attnc_mlir_library(attnc_pass_utils
  Builder.cpp Workspace.cpp)
target_link_libraries(attnc_pass_utils
  PUBLIC attnc_dialects attnc_kernel MLIRPass MLIRTransforms)
