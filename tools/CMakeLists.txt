add_executable(attnc-opt AttncOpt.cpp)
attnc_mlir_settings(attnc-opt)
target_link_libraries(attnc-opt PRIVATE attnc_passes MLIROptLib LLVMRemarks)

add_executable(attnc-fit-cost-model FitCostModel.cpp ${PROJECT_SOURCE_DIR}/runtime/api/NoCompiler.cpp)
target_link_libraries(attnc-fit-cost-model PRIVATE attnc_cost_model_fit)
target_compile_options(attnc-fit-cost-model PRIVATE -O0)

# Only .ci/run asks for it, once libclang-22-dev is installed.
add_library(attnc_tidy_scope MODULE EXCLUDE_FROM_ALL TidyScope.cpp)
target_include_directories(attnc_tidy_scope SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_compile_options(attnc_tidy_scope PRIVATE -O0)
