attnc_mlir_library(attnc_launch_plan
  LaunchPlan.cpp)
target_link_libraries(attnc_launch_plan
  PUBLIC attnc_dialects attnc_kernel)

add_subdirectory(cpu)
add_subdirectory(cuda)
