# Finds MLIR 22 and defines attnc_mlir_library() and attnc_dialect().
find_program(ATTNC_LLVM_CONFIG NAMES llvm-config-22 llvm-config)
if(ATTNC_LLVM_CONFIG)
  execute_process(COMMAND ${ATTNC_LLVM_CONFIG} --prefix
                  OUTPUT_VARIABLE llvm_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(MLIR CONFIG HINTS ${llvm_prefix}/lib/cmake/mlir)
if(NOT MLIR_FOUND OR NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "attnc needs MLIR and LLVM 22. On Debian 12, scripts/demo installs them.")
endif()

find_library(ATTNC_LIBZ libz.a REQUIRED)
# Debian's static targets also name the shared LLVM. Two copies abort on load.
foreach(target IN LISTS MLIR_EXPORTED_TARGETS ITEMS LLVMSupport)
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  if(libraries)
    list(FILTER libraries EXCLUDE REGEX "^(\\$<LINK_ONLY:)?(LLVM|MLIR)>?$|libz3")
    list(TRANSFORM libraries REPLACE "zstd::libzstd_shared" "zstd::libzstd_static")
    list(TRANSFORM libraries REPLACE "ZLIB::ZLIB" "${ATTNC_LIBZ}")
    set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
  endif()
endforeach()

function(attnc_mlir_settings name)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PUBLIC
                             ${MLIR_INCLUDE_DIRS} ${PROJECT_BINARY_DIR}/generated)
  # This code only builds IR, and compiles in half the time at -O1.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

attnc_header_set(attnc_mlir_headers
  <mlir/Dialect/Arith/IR/Arith.h> <mlir/Dialect/LLVMIR/LLVMDialect.h> <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/SCF/IR/SCF.h> <mlir/Dialect/Vector/IR/VectorOps.h> <mlir/IR/Builders.h>
  <mlir/IR/BuiltinOps.h> <mlir/IR/DialectImplementation.h> <mlir/IR/IRMapping.h>
  <mlir/IR/Matchers.h> <mlir/IR/PatternMatch.h> <mlir/Pass/Pass.h> <mlir/Pass/PassManager.h>
  <llvm/ADT/TypeSwitch.h> <llvm/Support/FormatVariadic.h>)
attnc_mlir_settings(attnc_mlir_headers)

function(attnc_mlir_library name)
  add_library(${name} STATIC ${ARGN})
  attnc_mlir_settings(${name})
  target_precompile_headers(${name} REUSE_FROM attnc_mlir_headers)
endfunction()

# Generates the C++ of the dialect in ir/dialects/<file>.td, and appends its paths to the list `outputs`.
function(attnc_dialect file dialect outputs)
  set(source ${PROJECT_SOURCE_DIR}/ir/dialects/${file}.td)
  file(GLOB descriptions ${PROJECT_SOURCE_DIR}/ir/dialects/*.td)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated/ir/dialects)
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  foreach(part dialect typedef op)
    foreach(side decls defs)
      set(output ${PROJECT_BINARY_DIR}/generated/ir/dialects/${file}.${part}-${side}.inc)
      add_custom_command(OUTPUT ${output} DEPENDS ${descriptions} VERBATIM
        COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen -gen-${part}-${side} -dialect=${dialect}
                -typedefs-dialect=${dialect} -op-include-regex=^${dialect}[.]
                ${includes} -I${PROJECT_SOURCE_DIR}
                --write-if-changed ${source} -o ${output})
      list(APPEND ${outputs} ${output})
    endforeach()
  endforeach()
  set(${outputs} ${${outputs}} PARENT_SCOPE)
endfunction()
