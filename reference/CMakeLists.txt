# Calls libattnc.so. The static runtime provides only sample inputs and the CUDA driver loader.
attnc_library(attnc_reference
  DeviceTensors.cpp HostTensor.cpp IntegerConversion.cpp Reference.cpp ReferenceExpression.cpp
  ReferenceRows.cpp Safetensors.cpp Workload.cpp)
target_link_libraries(attnc_reference
  PUBLIC attnc attnc_runtime_aot)
