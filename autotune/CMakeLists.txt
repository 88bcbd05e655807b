add_library(attnc_autotune OBJECT
  CandidateRunner.cpp DeviceTimer.cpp Search.cpp SearchSpace.cpp Tune.cpp)
target_link_libraries(attnc_autotune PUBLIC attnc_runtime)
target_precompile_headers(attnc_autotune REUSE_FROM attnc_plain_headers)

# For scripts/fit-cost-model and its tests. It is not part of the library.
add_library(attnc_cost_model_fit STATIC EXCLUDE_FROM_ALL CostModelFit.cpp)
target_link_libraries(attnc_cost_model_fit PUBLIC attnc_runtime PRIVATE Eigen3::Eigen)
target_compile_options(attnc_cost_model_fit PRIVATE -O1) # Eigen is slow to optimise further.
