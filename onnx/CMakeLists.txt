# libattnc_onnxruntime.so. It needs one header of ONNX Runtime, and links nothing of it.
find_path(ATTNC_ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h HINTS ENV ONNXRUNTIME_ROOT
          PATH_SUFFIXES onnxruntime include include/onnxruntime include/onnxruntime/core/session)
if(NOT ATTNC_ONNXRUNTIME_INCLUDE_DIR)
  message(NOTICE "The ONNX Runtime library and its tests are left out: onnxruntime_c_api.h was not "
                 "found. Set ONNXRUNTIME_ROOT, or run scripts/wheel, which fetches it with micromamba.")
  return()
endif()

add_library(attnc_onnxruntime SHARED Library.cpp Node.cpp StandardAttention.cpp Training.cpp)
target_include_directories(attnc_onnxruntime SYSTEM PUBLIC ${ATTNC_ONNXRUNTIME_INCLUDE_DIR})
target_include_directories(attnc_onnxruntime PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(attnc_onnxruntime PRIVATE attnc)
# ONNX Runtime closes the library with the options that registered it, but sessions may live on.
target_link_options(attnc_onnxruntime PRIVATE LINKER:--gc-sections,--no-undefined,-z,nodelete)
set_target_properties(attnc_onnxruntime PROPERTIES INSTALL_RPATH $ORIGIN)

# For PYTHONPATH=build/python, where the package looks as it does in the wheel.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/attnc)
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${PROJECT_BINARY_DIR}/python/attnc/lib SYMBOLIC)

install(TARGETS attnc_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS attnc_onnxruntime LIBRARY DESTINATION attnc/lib COMPONENT wheel EXCLUDE_FROM_ALL)
