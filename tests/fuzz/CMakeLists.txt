# Only the parsers are built here, with sanitizers. See docs/testing.md.
file(GLOB parsers ${PROJECT_SOURCE_DIR}/ir/expression/*.cpp ${PROJECT_SOURCE_DIR}/ir/spec/*.cpp)
add_library(fuzzed_parsers OBJECT ${parsers} ${PROJECT_SOURCE_DIR}/support/Json.cpp)
target_include_directories(fuzzed_parsers PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzzed_parsers PUBLIC ${sanitizers} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(fuzzed_parsers PUBLIC ${sanitizers})
target_link_libraries(fuzzed_parsers PUBLIC nlohmann_json::nlohmann_json)

add_executable(fuzz-expression FuzzExpression.cpp)
add_executable(fuzz-spec FuzzSpec.cpp)
foreach(parser expression spec)
  target_link_libraries(fuzz-${parser} PRIVATE fuzzed_parsers)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${parser})
  add_test(NAME fuzz.${parser}
    COMMAND fuzz-${parser} -max_total_time=600 -timeout=60 -print_final_stats=1
            -dict=${CMAKE_CURRENT_SOURCE_DIR}/words.dict
            ${parser} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${parser})
endforeach()
