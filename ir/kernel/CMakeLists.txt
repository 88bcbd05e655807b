attnc_library(attnc_kernel
  Artifact.cpp)
target_link_libraries(attnc_kernel
  PUBLIC attnc_expression)
