attnc_mlir_library(attnc_tiling_passes
  AxisInfo.cpp KernelArguments.cpp LoopNestBuilder.cpp PartitionKernels.cpp RaggedIndexing.cpp
  TileProgram.cpp ZeroAnalysis.cpp)
target_link_libraries(attnc_tiling_passes
  PUBLIC attnc_pass_utils)
