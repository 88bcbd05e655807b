# Defaults for what the caller has not chosen. MLIR's headers compile several times faster with
# clang and a precompiled header than with GCC.
find_program(ATTNC_CLANGXX clang++-22)
find_program(ATTNC_CLANG clang-22)
if(ATTNC_CLANGXX AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  set(CMAKE_CXX_COMPILER ${ATTNC_CLANGXX})
  set(CMAKE_C_COMPILER ${ATTNC_CLANG})
endif()

find_program(ATTNC_LLD ld.lld-22)
if(ATTNC_LLD AND CMAKE_CXX_COMPILER MATCHES "clang")
  add_link_options(-fuse-ld=lld)
endif()

find_program(ATTNC_CCACHE ccache)
if(ATTNC_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      ${ATTNC_CCACHE})
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
