add_subdirectory(${PROJECT_SOURCE_DIR}/examples ${PROJECT_BINARY_DIR}/examples)

# The runtime alone, with a compiler that only records what it is asked.
attnc_test_program(runtime_unit_tests
  BackwardTest.cpp CApiTest.cpp CacheTest.cpp CallTest.cpp InputsTest.cpp
  ResourceLimitsTest.cpp SpecTest.cpp ThreadsTest.cpp)
target_link_libraries(runtime_unit_tests PRIVATE attnc_autotune)
add_test(NAME runtime.unit COMMAND runtime_unit_tests)

# libattnc.so as a program sees it. The CUDA tests use whichever driver is loaded.
attnc_test_program(runtime_library_tests CudaTest.cpp LibraryTest.cpp)
target_link_libraries(runtime_library_tests PRIVATE attnc_reference)
add_test(NAME runtime.cpu COMMAND runtime_library_tests --gtest_filter=-*Cuda*)
foreach(arch sm_80 sm_90)
  add_test(NAME runtime.${arch}
    COMMAND gpusim --arch ${arch} --devices 2 -- $<TARGET_FILE:runtime_library_tests>
            --gtest_filter=*Cuda*)
  set_tests_properties(runtime.${arch} PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED)
endforeach()

foreach(suite cli cli_files gpu_setup package)
  add_test(NAME runtime.${suite}
    COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short ${CMAKE_CURRENT_SOURCE_DIR}/test_${suite}.py)
  set_tests_properties(runtime.${suite} PROPERTIES ENVIRONMENT ATTNC_BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
