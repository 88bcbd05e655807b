# NoCompiler.cpp takes the place of jit/ and autotune/ in programs that lack them.
attnc_library(attnc_runtime
  Api.cpp BundleApi.cpp CApi.cpp)
target_link_libraries(attnc_runtime
  PUBLIC attnc_runtime_dispatch)
set_source_files_properties(CApi.cpp PROPERTIES
                            COMPILE_DEFINITIONS ATTNC_VERSION="${PROJECT_VERSION}")
