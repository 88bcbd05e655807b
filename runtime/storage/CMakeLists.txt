find_library(ATTNC_LIBMD libmd.a REQUIRED)
attnc_library(attnc_runtime_storage
  Bundle.cpp DiskCache.cpp FormatKernelKey.cpp FormatSupport.cpp FormatV1.cpp KernelVersions.cpp
  Serialize.cpp TuningRecord.cpp)
target_link_libraries(attnc_runtime_storage
  PUBLIC attnc_runtime_call
  PRIVATE ${ATTNC_LIBMD} zstd::libzstd_static)
