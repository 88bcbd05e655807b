# libattnc.so, which is the runtime with the compiler; libattnc_runtime.so, which lacks it; and their
# CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Nothing in the shared library refers to some of the exported functions that these define.
set(exporting_libraries attnc_runtime attnc_runtime_storage attnc_runtime_call attnc_runtime_device
                        attnc_spec)

function(public_library target name)
  add_library(${target} SHARED ${ARGN})
  add_library(attnc::${name} ALIAS ${target})
  target_sources(${target} PUBLIC FILE_SET HEADERS BASE_DIRS include
                 FILES include/attnc/attnc.h include/attnc/attnc.hpp include/attnc/deploy.hpp
                       include/attnc/errors.hpp include/attnc/threads.hpp)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_link_libraries(${target} PUBLIC dlpack::dlpack PRIVATE attnc_runtime)
  foreach(library IN LISTS exporting_libraries)
    set_property(TARGET ${target} PROPERTY LINK_LIBRARY_OVERRIDE_${library} WHOLE_ARCHIVE)
  endforeach()

  # LLVM stays hidden, or it would clash with another copy in the process. The library is never
  # unloaded, since its threads outlive a call.
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${exports},--gc-sections,--as-needed,--no-undefined,-z,nodelete
    LINKER:-Bsymbolic-functions)
  if(ATTNC_LLD AND CMAKE_CXX_COMPILER MATCHES "clang")
    target_link_options(${target} PRIVATE LINKER:--icf=all)
  endif()
  set_target_properties(${target} PROPERTIES
                        SOVERSION 0 LINK_DEPENDS ${exports} EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT attnc FILE_SET HEADERS
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()

public_library(attnc attnc $<TARGET_OBJECTS:attnc_autotune>)
target_link_libraries(attnc PRIVATE attnc_jit)

public_library(attnc_runtime_only runtime runtime/api/NoCompiler.cpp)
set_target_properties(attnc_runtime_only PROPERTIES OUTPUT_NAME attnc_runtime)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnc)
install(EXPORT attnc NAMESPACE attnc:: FILE attncTargets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(attncConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/attncConfig.cmake ${PROJECT_BINARY_DIR}/attncConfigVersion.cmake
        DESTINATION ${package_folder})
install(FILES LICENSE THIRD_PARTY_NOTICES TYPE DOC)
