# Sets ATTNC_CUDA_INCLUDE_DIR to a folder with cuda.h and nvrtc.h, and defines attnc_cuda_headers.
# attnc links no CUDA library: it loads the driver and NVRTC when they are first needed.
find_package(Python 3.9 COMPONENTS Interpreter)
if(Python_Interpreter_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys; print(';'.join(p + '/nvidia/cu13/include' for p in sys.path if p))"
    OUTPUT_VARIABLE pip_includes OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

function(attnc_has_cuda_h result folder)
  if(NOT EXISTS ${folder}/cuda.h)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(ATTNC_CUDA_INCLUDE_DIR nvrtc.h VALIDATOR attnc_has_cuda_h
          HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda ${pip_includes} PATH_SUFFIXES include)
if(NOT ATTNC_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR
    "attnc needs cuda.h and nvrtc.h. Set CUDA_HOME to a CUDA toolkit, or install the pip packages "
    "nvidia-cuda-runtime and nvidia-cuda-nvrtc and pass that Python as -DPython_EXECUTABLE=...")
endif()

add_library(attnc_cuda_headers INTERFACE)
target_include_directories(attnc_cuda_headers SYSTEM INTERFACE ${ATTNC_CUDA_INCLUDE_DIR})
target_link_libraries(attnc_cuda_headers INTERFACE ${CMAKE_DL_LIBS})

# Programs in the build tree find NVRTC through this link, so no path is compiled in.
file(GLOB nvrtc_libraries ${ATTNC_CUDA_INCLUDE_DIR}/../lib*/libnvrtc.so.*)
if(nvrtc_libraries)
  list(GET nvrtc_libraries 0 nvrtc_library)
  cmake_path(GET nvrtc_library PARENT_PATH nvrtc_folder)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  file(CREATE_LINK ${nvrtc_folder} ${PROJECT_BINARY_DIR}/lib/nvrtc SYMBOLIC)
endif()
