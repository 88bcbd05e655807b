# torch's CUDA runtime cannot use the simulator, so scripts/gpu-check has the CUDA side.
add_test(NAME torch COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short --timeout=900
                            ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(torch PROPERTIES COST 900
  ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")
