attnc_library(attnc_support
  BuildId.cpp ElementConversion.cpp Environment.cpp FileUtils.cpp ForkGuard.cpp Json.cpp
  ResourceLimits.cpp)
target_link_libraries(attnc_support
  PUBLIC dlpack::dlpack nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Eigen3::Eigen)
# Cache keys include this hash of the linked file.
target_link_options(attnc_support INTERFACE LINKER:--build-id=sha1)
