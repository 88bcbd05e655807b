attnc_mlir_library(attnc_cuda_codegen
  CudaCodegen.cpp Nvrtc.cpp NvrtcSelection.cpp Prelude.cpp Printer.cpp)
target_link_libraries(attnc_cuda_codegen
  PUBLIC attnc_launch_plan
  PRIVATE attnc_cuda_headers)
