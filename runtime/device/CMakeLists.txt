attnc_library(attnc_runtime_device
  CpuExecutor.cpp CudaDriver.cpp CudaExecutor.cpp DeviceQuery.cpp Executor.cpp GraphWorkspace.cpp
  ThreadPool.cpp WorkspaceAllocator.cpp)
target_link_libraries(attnc_runtime_device
  PUBLIC attnc_cuda_headers attnc_kernel
  PRIVATE Eigen3::Eigen)
