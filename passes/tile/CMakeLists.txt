attnc_mlir_library(attnc_tile_passes
  DecomposeToMaps.cpp FuseMaps.cpp LinearizeGrid.cpp OnlineSoftmax.cpp SplitKv.cpp
  SplitMaskedLoops.cpp)
target_link_libraries(attnc_tile_passes
  PUBLIC attnc_pass_utils)
