attnc_mlir_library(attnc_nvidia_passes
  AllocateSharedMemory.cpp DeferLaneReductions.cpp PipelineCpAsync.cpp PipelineMma.cpp
  PromoteToSharedMemory.cpp ReorderAsyncMma.cpp RescaleF16Underflow.cpp ScheduleTiles.cpp
  SpecializeWarps.cpp)
target_link_libraries(attnc_nvidia_passes
  PUBLIC attnc_pass_utils)

add_subdirectory(distribute)
