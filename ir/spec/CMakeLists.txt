attnc_library(attnc_spec
  Spec.cpp SpecExpressions.cpp StoredSpec.cpp)
target_link_libraries(attnc_spec
  PUBLIC attnc_kernel)
