attnc_mlir_library(attnc_sparsity_passes
  AffineMaskAnalysis.cpp BuildBlockMask.cpp EvaluateMaskTiles.cpp IntervalAnalysis.cpp
  RewriteLoopBounds.cpp SliceCloner.cpp SpecializeMasks.cpp)
target_link_libraries(attnc_sparsity_passes
  PUBLIC attnc_tiling_passes)
