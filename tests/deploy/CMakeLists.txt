attnc_test_program(deploy_tests
  CostModelFitTest.cpp CoverageTest.cpp FormatTest.cpp LegalityTest.cpp ModelTest.cpp TunerTest.cpp)
set_source_files_properties(FormatTest.cpp PROPERTIES
  COMPILE_DEFINITIONS ATTNC_SAMPLES_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/samples")
target_link_libraries(deploy_tests PRIVATE attnc_autotune attnc_cost_model_fit attnc_jit)
add_test(NAME deploy.cpu COMMAND deploy_tests --gtest_filter=-*Gpu*)
foreach(arch sm_80 sm_90)
  add_test(NAME deploy.${arch}
    COMMAND gpusim --arch ${arch} -- $<TARGET_FILE:deploy_tests> --gtest_filter=*Gpu*)
  set_tests_properties(deploy.${arch} PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED COST 40)
endforeach()

add_executable(runtime_only_server RuntimeOnly.cpp)
target_link_libraries(runtime_only_server PRIVATE attnc::runtime attnc_runtime_device)

if(ATTNC_BUILD_PYTHON)
  add_test(NAME deploy.python
    COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short --timeout=600 ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(deploy.python PROPERTIES COST 100
    ENVIRONMENT "ATTNC_BUILD_DIR=${PROJECT_BINARY_DIR};OPENBLAS_NUM_THREADS=1")
endif()
