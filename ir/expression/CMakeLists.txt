attnc_library(attnc_expression
  Builtins.cpp CanonicalForm.cpp Lexer.cpp Parser.cpp TypedValue.cpp)
target_link_libraries(attnc_expression
  PUBLIC attnc_support)
