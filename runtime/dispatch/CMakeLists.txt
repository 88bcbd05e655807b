attnc_library(attnc_runtime_dispatch
  Dispatcher.cpp KernelRegistry.cpp LoadedKernel.cpp SpecRecorder.cpp)
target_link_libraries(attnc_runtime_dispatch
  PUBLIC attnc_runtime_aot attnc_runtime_storage)
