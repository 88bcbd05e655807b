add_library(attnc_nvrtc STATIC
  ${PROJECT_SOURCE_DIR}/codegen/cuda/Nvrtc.cpp ${PROJECT_SOURCE_DIR}/codegen/cuda/NvrtcSelection.cpp)
target_link_libraries(attnc_nvrtc PUBLIC attnc_types PRIVATE attnc_cuda_headers)

find_package(dlpack REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(Threads REQUIRED)
find_library(ATTNC_LIBMD libmd.a REQUIRED)

# Plumbing with no rules of attention in it, which the command and the tests use too.
add_library(attnc_support STATIC
  CudaDriver.cpp Files.cpp Fork.cpp ResourceLimits.cpp Storage.cpp
  ${PROJECT_SOURCE_DIR}/ir/Json.cpp)
target_include_directories(attnc_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnc_support
  PUBLIC attnc_cuda_headers dlpack::dlpack nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Eigen3::Eigen)

# The command reads expressions too, for its samples and its reference.
set(ir ${PROJECT_SOURCE_DIR}/ir)
add_library(attnc_expressions STATIC
  ${ir}/ExpressionFunctions.cpp ${ir}/ExpressionParser.cpp ${ir}/ExpressionPrograms.cpp
  ${ir}/ExpressionTerm.cpp ${ir}/ExpressionTokens.cpp ${ir}/SpecPrograms.cpp)
target_include_directories(attnc_expressions PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnc_expressions PUBLIC dlpack::dlpack)
target_link_libraries(attnc_support PUBLIC attnc_expressions)

add_library(attnc_runtime STATIC
  Api.cpp BuildId.cpp CApi.cpp Call.cpp CpuExecutor.cpp CudaExecutor.cpp DiskCache.cpp
  Dropout.cpp Environment.cpp Executor.cpp Inputs.cpp KernelCache.cpp Operands.cpp Serialize.cpp
  Targets.cpp Tensor.cpp Threads.cpp ${PROJECT_SOURCE_DIR}/ir/Spec.cpp ${ir}/StoredSpec.cpp)
target_sources(attnc_runtime PRIVATE
  Build.cpp Bundle.cpp Catalog.cpp Coverage.cpp Describe.cpp LoadedKernel.cpp Records.cpp
  SampleCalls.cpp Samples.cpp Substitutes.cpp UsedSpecs.cpp)
target_sources(attnc_runtime PRIVATE
  CallView.cpp GraphWorkspace.cpp NamedInputs.cpp Parameters.cpp Sequences.cpp Workspace.cpp)
target_sources(attnc_runtime PRIVATE FormatSupport.cpp FormatV1.cpp KernelVersions.cpp)
target_include_directories(attnc_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(attnc_runtime
  PUBLIC attnc_support attnc_types dlpack::dlpack
  PRIVATE attnc_nvrtc Eigen3::Eigen ${ATTNC_LIBMD} zstd::libzstd_static)
# Cache keys include this hash of the linked file.
target_link_options(attnc_runtime INTERFACE LINKER:--build-id=sha1)
set_source_files_properties(CApi.cpp PROPERTIES
                            COMPILE_DEFINITIONS ATTNC_VERSION="${PROJECT_VERSION}")
attnc_use_plain_headers(attnc_expressions attnc_nvrtc attnc_runtime attnc_support)
