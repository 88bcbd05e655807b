attnc_dialect(Attn attn generated)
attnc_dialect(Nv nv generated)
attnc_dialect(Tile tile generated)
attnc_mlir_library(attnc_dialects
  Attn.cpp Nv.cpp Tile.cpp ${generated})
target_link_libraries(attnc_dialects
  PUBLIC MLIRArithDialect MLIRMathDialect MLIRSCFDialect LLVMSupport)
