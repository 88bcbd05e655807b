attnc_mlir_library(attnc_vectorize_pass
  ElementwiseLoops.cpp GatherScatter.cpp HoistInvariants.cpp LiveRows.cpp LoadStore.cpp
  MatmulMicrokernel.cpp Random.cpp ScratchAllocator.cpp Vectorize.cpp)
target_link_libraries(attnc_vectorize_pass
  PUBLIC attnc_cpu_passes)
