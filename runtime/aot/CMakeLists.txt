attnc_library(attnc_runtime_aot
  EnumerateKernels.cpp KernelCompatibility.cpp SampleCalls.cpp SampleTensors.cpp)
target_link_libraries(attnc_runtime_aot
  PUBLIC attnc_runtime_call)
