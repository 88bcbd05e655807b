attnc_mlir_library(attnc_attn_passes
  DerivativeRules.cpp FoldScale.cpp ForwardModeAutodiff.cpp HoistScalars.cpp Rematerialize.cpp
  ReverseModeAutodiff.cpp)
target_link_libraries(attnc_attn_passes
  PUBLIC attnc_import attnc_pass_utils)
