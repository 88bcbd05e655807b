add_test(NAME lit
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/lit --verbose --path $<TARGET_FILE_DIR:attnc-opt>
          --path ${LLVM_TOOLS_BINARY_DIR} --param output=${CMAKE_CURRENT_BINARY_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR})
