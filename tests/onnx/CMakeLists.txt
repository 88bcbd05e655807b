add_test(NAME onnx.cpu
  COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short --timeout=600 ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(onnx.cpu PROPERTIES COST 60
  ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OPENBLAS_NUM_THREADS=1")

attnc_test_program(onnx_cuda_tests CudaTest.cpp)
target_link_libraries(onnx_cuda_tests PRIVATE attnc_onnxruntime attnc_runtime_device)
add_test(NAME onnx.sm_90 COMMAND gpusim --arch sm_90 --devices 2 -- $<TARGET_FILE:onnx_cuda_tests>)
set_tests_properties(onnx.sm_90 PROPERTIES
                     ENVIRONMENT ATTNC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
