# Most of the time to compile or lint a file goes to other projects' headers, so targets share
# precompiled sets of them. A set holds none of attnc's own, which would rebuild all at each edit.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>") # For ccache.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/Empty.cpp CONTENT "")

# Takes the headers. Its users must be compiled with the same options as the target `name`.
function(attnc_header_set name)
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/generated/Empty.cpp)
  target_precompile_headers(${name} PRIVATE ${ARGN})
endfunction()

set(ATTNC_PLAIN_HEADERS
  <algorithm> <charconv> <chrono> <cmath> <filesystem> <fstream> <functional> <future> <map>
  <memory> <optional> <random> <ranges> <set> <span> <sstream> <thread> <nlohmann/json.hpp>)
attnc_header_set(attnc_plain_headers ${ATTNC_PLAIN_HEADERS})
target_link_libraries(attnc_plain_headers PRIVATE nlohmann_json::nlohmann_json)

# A static library that uses no MLIR. Takes its sources.
function(attnc_library name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_precompile_headers(${name} REUSE_FROM attnc_plain_headers)
endfunction()
