find_package(CLI11 REQUIRED)

add_executable(attnc_cli Commands.cpp Deploying.cpp Doctor.cpp Main.cpp Support.cpp)
target_link_libraries(attnc_cli PRIVATE attnc_reference CLI11::CLI11)
target_link_options(attnc_cli PRIVATE LINKER:--gc-sections)
# These sources only parse arguments and print results; -O0 compiles them much faster.
target_compile_options(attnc_cli PRIVATE -O0)
file(RELATIVE_PATH library_directory ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(attnc_cli PROPERTIES
  OUTPUT_NAME attnc INSTALL_RPATH "$ORIGIN/${library_directory};$ORIGIN/../lib")
install(TARGETS attnc_cli)
