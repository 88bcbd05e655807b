find_package(benchmark REQUIRED)

add_executable(attnc-bench CompileTime.cpp)
target_link_libraries(attnc-bench PRIVATE
  attnc attnc_reference attnc_autotune attnc_jit benchmark::benchmark_main)
target_link_options(attnc-bench PRIVATE LINKER:--gc-sections)

add_library(attnc_limits MODULE Limits.cpp)
target_link_libraries(attnc_limits PRIVATE attnc)
target_compile_options(attnc_limits PRIVATE -O3 -ffp-contract=fast)

# These keep the benchmarks working. They fail on a wrong result, never on a time.
add_test(NAME bench.compile COMMAND attnc-bench --benchmark_filter=compile/cpu)
set_tests_properties(bench.compile PROPERTIES FAIL_REGULAR_EXPRESSION "ERROR OCCURRED"
                     ENVIRONMENT ATTNC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
if(ATTNC_BUILD_PYTHON)
  add_test(NAME bench.speed COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short --timeout=600
                                    ${PROJECT_SOURCE_DIR}/tests/bench)
  set_tests_properties(bench.speed PROPERTIES
                       ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;ATTNC_NUM_THREADS=1")
endif()
