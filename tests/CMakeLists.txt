find_package(GTest REQUIRED)

function(attnc_test_settings name)
  # GoogleTest's macros take three times as long to compile when optimised. Programs take -fPIC, as
  # the precompiled headers do.
  target_compile_options(${name} PRIVATE -O0 -fPIC)
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json)
endfunction()

set(headers ${ATTNC_PLAIN_HEADERS} <regex> <gmock/gmock.h>)
attnc_header_set(attnc_test_headers ${headers})
attnc_test_settings(attnc_test_headers)
attnc_header_set(attnc_mlir_test_headers ${headers} <mlir/IR/BuiltinOps.h> <mlir/Pass/PassManager.h>)
attnc_mlir_settings(attnc_mlir_test_headers)
attnc_test_settings(attnc_mlir_test_headers)

# Takes the sources, and MLIR if they include its headers.
function(attnc_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "MLIR" "" "")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  if(arg_MLIR)
    attnc_mlir_settings(${name})
    target_precompile_headers(${name} REUSE_FROM attnc_mlir_test_headers)
  else()
    target_precompile_headers(${name} REUSE_FROM attnc_test_headers)
  endif()
  attnc_test_settings(${name})
endfunction()

add_subdirectory(compiler)
add_subdirectory(cpu)
add_subdirectory(deploy)
add_subdirectory(gpusim)
add_subdirectory(lit)

if(ATTNC_BUILD_PYTHON)
  add_subdirectory(distributed)
  add_subdirectory(python)
  add_subdirectory(torch)
endif()
add_subdirectory(runtime)
if(ATTNC_BUILD_PYTHON AND TARGET attnc_onnxruntime)
  add_subdirectory(onnx)
endif()

option(ATTNC_BUILD_FUZZERS "Build the fuzzers of the parsers; needs clang and its runtime" OFF)
if(ATTNC_BUILD_FUZZERS)
  add_subdirectory(fuzz)
endif()
