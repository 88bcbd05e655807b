# Every process runs the same tests in the same order. The first failure stops them all.
function(distributed processes)
  add_test(NAME distributed.${processes}
    COMMAND ${Python_EXECUTABLE} -m torch.distributed.run --nproc-per-node=${processes}
            --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
            -m pytest -q -x --tb=short --timeout=300 ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
                  ATTNC_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
  set_tests_properties(distributed.${processes} PROPERTIES ENVIRONMENT "${environment}" COST 60)
endfunction()

distributed(2)
distributed(4 -k "not (compiles or blocks_cover or errors or partial or plain)")
# Each process would compile every kernel for itself, so the four find those of the two.
set_tests_properties(distributed.4 PROPERTIES DEPENDS distributed.2)
