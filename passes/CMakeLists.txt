add_subdirectory(utils)
add_subdirectory(attn)
add_subdirectory(tiling)
add_subdirectory(tile)
add_subdirectory(sparsity)
add_subdirectory(nvidia)
add_subdirectory(cpu)

attnc_mlir_library(attnc_passes
  LoweringSettings.cpp Pipeline.cpp)
target_link_libraries(attnc_passes
  PUBLIC attnc_attn_passes attnc_tile_passes attnc_sparsity_passes attnc_distribute_pass
         attnc_vectorize_pass)
