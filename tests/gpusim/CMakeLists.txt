# The GPU simulator: bin/gpusim and the stand-in driver that it puts on a command's library path.
# It shares no code with the compiler, and configures on its own: cmake -S tests/gpusim -B build.
cmake_minimum_required(VERSION 3.25)
project(gpusim LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  enable_testing()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  find_path(ATTNC_CUDA_INCLUDE_DIR cuda.h REQUIRED
    HINTS "${Python_SITELIB}/nvidia/cu13/include" PATHS /usr/local/cuda/include)
endif()
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

add_library(gpusim-support STATIC support/Fault.cpp support/Options.cpp)
target_include_directories(gpusim-support PUBLIC .)
target_link_libraries(gpusim-support PRIVATE nlohmann_json::nlohmann_json)

add_library(gpusim-driver SHARED
  driver/Context.cpp driver/Driver.cpp driver/Launch.cpp driver/Memory.cpp driver/Module.cpp
  driver/Stream.cpp driver/TensorMap.cpp
  isa/Barrier.cpp isa/BulkCopy.cpp isa/Compare.cpp isa/Control.cpp isa/Copy.cpp isa/Decoder.cpp
  isa/Floating.cpp isa/Integer.cpp isa/KernelBuilder.cpp isa/Matrix.cpp isa/Mbarrier.cpp
  isa/Memory.cpp isa/Move.cpp isa/Reduction.cpp isa/TensorCore.cpp
  machine/Block.cpp machine/Clock.cpp machine/GlobalMemory.cpp machine/Launch.cpp
  machine/Registers.cpp machine/SharedMemory.cpp machine/Warp.cpp
  ptx/Numbers.cpp ptx/Parser.cpp)
target_include_directories(gpusim-driver SYSTEM PRIVATE "${ATTNC_CUDA_INCLUDE_DIR}")
target_link_libraries(gpusim-driver PRIVATE gpusim-support Threads::Threads)
# It runs only where it is built, and is of no use unoptimised. Registers are read as many types,
# integers wrap, and a product and a sum must round separately unless the PTX fuses them.
target_compile_options(gpusim-driver PRIVATE
  -O2 -march=native -fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno)
target_precompile_headers(gpusim-driver PRIVATE
  <algorithm> <cmath> <functional> <map> <memory> <mutex> <optional> <string> <thread> <vector>)
target_link_options(gpusim-driver PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic)
set_target_properties(gpusim-driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/gpusim-driver")

add_executable(gpusim launcher/Main.cpp)
target_compile_definitions(gpusim PRIVATE GPUSIM_DRIVER_FOLDER="../gpusim-driver")
target_compile_options(gpusim PRIVATE -O0) # CLI11 is slow to optimise, and this only starts a process.
target_link_libraries(gpusim PRIVATE gpusim-support CLI11::CLI11)
set_target_properties(gpusim PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
add_dependencies(gpusim gpusim-driver)

# The calibration kernels take half a minute to compile, so only the tests ask for them.
set(tests "${CMAKE_CURRENT_SOURCE_DIR}/tests")
set(corpus "${CMAKE_BINARY_DIR}/calibration-corpus.json")
add_custom_command(OUTPUT "${corpus}"
  COMMAND "${CMAKE_COMMAND}" -E env "TRITON_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/triton-cache"
          "${Python_EXECUTABLE}" "${tests}/make_corpus.py" "${corpus}"
  DEPENDS tests/make_corpus.py tests/triton_corpus.py tests/cute_tile.cu requirements.txt
  COMMENT "Compiling the calibration kernels with Triton and CuTe")
add_custom_target(gpusim-corpus DEPENDS "${corpus}")
add_test(NAME gpusim.corpus
  COMMAND "${CMAKE_COMMAND}" --build "${CMAKE_BINARY_DIR}" --target gpusim-corpus)
set_tests_properties(gpusim.corpus PROPERTIES FIXTURES_SETUP gpusim-corpus)

set(pytest "${Python_EXECUTABLE}" -m pytest -q -p no:cacheprovider)
# Triton omits these two fences, and hardware forgives it.
add_test(NAME gpusim.calibration
  COMMAND gpusim --arch sm_90 --allow cp-async-proxy-fence,mbarrier-init-fence
          -- ${pytest} "${tests}/test_calibration.py")
set_tests_properties(gpusim.calibration PROPERTIES
  FIXTURES_REQUIRED gpusim-corpus ENVIRONMENT "GPUSIM_CORPUS=${corpus}")

add_test(NAME gpusim.instructions
  COMMAND gpusim --arch sm_90
          -- ${pytest} "${tests}/test_scalar_instructions.py" "${tests}/test_warp_instructions.py")

foreach(name IN ITEMS driver rules)
  add_test(NAME gpusim.${name} COMMAND ${pytest} "${tests}/test_${name}.py")
  set_tests_properties(gpusim.${name} PROPERTIES ENVIRONMENT "GPUSIM_BUILD_DIR=${CMAKE_BINARY_DIR}")
endforeach()

if(NOT PROJECT_IS_TOP_LEVEL)
  add_test(NAME gpusim.forward COMMAND ${pytest} "${tests}/test_forward_deletions.py")
  set_tests_properties(gpusim.forward PROPERTIES ENVIRONMENT "GPUSIM_BUILD_DIR=${CMAKE_BINARY_DIR}")
endif()
