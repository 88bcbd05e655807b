find_program(ATTNC_NVDISASM nvdisasm
             HINTS ${pip_includes} ${ATTNC_CUDA_INCLUDE_DIR} PATH_SUFFIXES ../bin)

attnc_test_program(compiler-tests MLIR
  ../cpu/CpuHarness.cpp EngineTest.cpp MatrixProductTest.cpp NvrtcSelectionTest.cpp
  OnlineSoftmaxTest.cpp Sass.cpp SassTest.cpp ScheduleTest.cpp)
target_link_libraries(compiler-tests PRIVATE attnc_autotune attnc_jit)
set_source_files_properties(Sass.cpp PROPERTIES
                            COMPILE_DEFINITIONS ATTNC_NVDISASM="${ATTNC_NVDISASM}")

add_test(NAME compiler.cpu COMMAND compiler-tests --gtest_filter=*/Vector)
add_test(NAME compiler.sm_80
  COMMAND gpusim --arch sm_80 -- $<TARGET_FILE:compiler-tests> --gtest_filter=*/MmaSync)
add_test(NAME compiler.sm_90
  COMMAND gpusim --arch sm_90 -- $<TARGET_FILE:compiler-tests> --gtest_filter=*/MmaSync:*/Wgmma)
add_test(NAME compiler.code COMMAND compiler-tests --gtest_filter=-*/Vector:*/MmaSync:*/Wgmma)
set_tests_properties(compiler.cpu compiler.sm_80 compiler.sm_90 compiler.code PROPERTIES
                     FAIL_REGULAR_EXPRESSION "SKIPPED;Running 0 tests")
