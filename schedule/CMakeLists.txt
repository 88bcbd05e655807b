attnc_library(attnc_schedule
  CostModel.cpp CpuHeuristics.cpp CudaHeuristics.cpp Heuristics.cpp Legality.cpp)
target_link_libraries(attnc_schedule
  PUBLIC attnc_kernel)
