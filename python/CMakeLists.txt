find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
# nanobind asks for this target, which CMake 3.25 lacks. On Linux the two are the same.
if(NOT TARGET Python::SABIModule)
  add_library(Python::SABIModule ALIAS Python::Module)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Built with Python 3.12 or later, the module uses the stable ABI and runs on all of those.
set(package ${CMAKE_CURRENT_BINARY_DIR}/attnc)
set(wheel COMPONENT wheel EXCLUDE_FROM_ALL)
function(python_module target name)
  nanobind_add_module(${target} STABLE_ABI NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${target} PRIVATE attnc)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS ${target} LIBRARY DESTINATION attnc ${wheel})
endfunction()

python_module(attnc_python _core bindings/Module.cpp)
python_module(attnc_torch _torch bindings/TorchHost.cpp bindings/TorchModule.cpp)

# With these links, PYTHONPATH=build/python imports the package from the build tree.
file(MAKE_DIRECTORY ${package})
file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/attnc CONFIGURE_DEPENDS attnc/*.py)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/attnc/${source} ${package}/${source} SYMBOLIC)
endforeach()
foreach(folder torch transformers)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/attnc/${folder} ${package}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)

install(TARGETS attnc LIBRARY DESTINATION attnc/lib ${wheel} NAMELINK_SKIP)
install(TARGETS attnc_cli RUNTIME DESTINATION attnc/bin ${wheel})
