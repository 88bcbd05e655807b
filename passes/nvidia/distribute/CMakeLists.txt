attnc_mlir_library(attnc_distribute_pass
  AsyncPipeline.cpp Distribute.cpp Elementwise.cpp GlobalMemory.cpp MmaSync.cpp Random.cpp
  ThreadBuilder.cpp WarpRoles.cpp Wgmma.cpp)
target_link_libraries(attnc_distribute_pass
  PUBLIC attnc_nvidia_passes)
