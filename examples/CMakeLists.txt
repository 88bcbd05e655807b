# Builds on its own against an installed attnc: cmake -S examples -B build -DCMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.25)
project(attnc_examples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(attnc 0.1 REQUIRED)
endif()

add_executable(example_c attention.c)
target_link_libraries(example_c PRIVATE attnc::attnc)

add_executable(example_cpp attention.cpp)
target_link_libraries(example_cpp PRIVATE attnc::attnc)
