attnc_test_program(cpu-tests MLIR
  AttentionTest.cpp CpuHarness.cpp IndexingTest.cpp ScalarOpsTest.cpp TileKernelTest.cpp)
target_link_libraries(cpu-tests PRIVATE attnc_autotune attnc_jit Eigen3::Eigen)
add_test(NAME cpu COMMAND cpu-tests)
