cmake_minimum_required(VERSION 3.25)
include(cmake/PreferredTools.cmake)
project(attnc VERSION 0.1.0 LANGUAGES C CXX)

option(ATTNC_BUILD_TESTS "Build the tests, the GPU simulator and the benchmarks" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -ffunction-sections -fdata-sections)

include(cmake/Mlir.cmake)
find_package(nlohmann_json 3.11 REQUIRED)

add_subdirectory(ir)
add_subdirectory(passes)

if(ATTNC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
