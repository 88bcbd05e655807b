# The first three use no MLIR, so that the runtime need not link it.
add_subdirectory(expression)
add_subdirectory(kernel)
add_subdirectory(spec)
add_subdirectory(dialects)
add_subdirectory(import)
