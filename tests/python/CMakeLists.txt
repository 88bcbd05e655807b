# The conformance tests, once for each target. Each target draws different random specs.
function(conformance name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "CPU_LEVEL" "UNDER;PYTEST")
  add_test(NAME python.${name}
    COMMAND ${arg_UNDER} ${Python_EXECUTABLE} -m pytest -q --tb=short --timeout=600
            ${CMAKE_CURRENT_SOURCE_DIR} ${arg_PYTEST})
  set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python OPENBLAS_NUM_THREADS=1)
  if(arg_CPU_LEVEL)
    list(APPEND environment ATTNC_CPU_LEVEL=${arg_CPU_LEVEL})
  endif()
  set_tests_properties(python.${name} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

# Every function but one is found in the real library, on which this depends.
add_library(nvrtc_without_ptxas MODULE NvrtcWithoutPtxas.cpp)
target_link_libraries(nvrtc_without_ptxas PRIVATE attnc_cuda_headers ${nvrtc_library})
target_link_options(nvrtc_without_ptxas PRIVATE LINKER:--no-as-needed)
set_target_properties(nvrtc_without_ptxas PROPERTIES OUTPUT_NAME nvrtc SUFFIX .so.13
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/without-ptxas)

# With PTXAS, the kernels are also assembled to machine code, as they are for a user.
function(simulated name arch)
  cmake_parse_arguments(PARSE_ARGV 2 arg "PTXAS" "" "GPUSIM;PYTEST")
  conformance(${name} UNDER gpusim --arch ${arch} --devices 2 ${arg_GPUSIM} --
              PYTEST --device cuda ${arg_PYTEST})
  if(NOT arg_PTXAS)
    set_property(TEST python.${name} PROPERTY ENVIRONMENT_MODIFICATION ATTNC_CACHE_DIR=unset:
                 ATTNC_NVRTC_DIR=set:$<TARGET_FILE_DIR:nvrtc_without_ptxas>)
  endif()
endfunction()

conformance(cpu PYTEST --random-specs 90 --training-specs 30)

# Targets that share most of their code with another leave most of these files to it.
set(few_variants "(everywhere or not (test_programs or test_ragged or test_jvp or test_sparsity))")

# The run above takes the host's best level. These take the ones below it.
file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
set(levels portable avx2 avx512)
set(flags_of_the_next_level avx2 avx512f avx512_bf16)
set(seed 1000)
foreach(level flag IN ZIP_LISTS levels flags_of_the_next_level)
  set(chosen "${few_variants} and not (test_libraries or each_broadcast or each_subset)")
  if(level STREQUAL "avx512") # The level above differs from it only in bf16.
    string(APPEND chosen " and (bf16 or test_random)")
  endif()
  if(cpu_flags MATCHES " ${flag}( |$)")
    conformance(cpu.${level} CPU_LEVEL ${level}
                PYTEST -m "kernel and not large and not native"
                       --random-specs 30 --training-specs 8 --variant-specs 4 --seed ${seed}
                       -k ${chosen})
    set_tests_properties(python.cpu.${level} PROPERTIES COST 150)
  endif()
  math(EXPR seed "${seed} + 1000")
endforeach()

set(programs "(test_example or test_random_variant)")
simulated(sm_90.programs sm_90 PTXAS PYTEST --variant-specs 5 --seed 90000 -k ${programs})
simulated(sm_90 sm_90 GPUSIM --counters ${CMAKE_CURRENT_BINARY_DIR}/counters.jsonl
          PYTEST --random-specs 30 --training-specs 10 --seed 90000 -k "not ${programs}")
# f32 takes the same mma.sync kernels on every GPU, so sm_90 has nearly all of its fixed cases.
simulated(sm_80 sm_80 PYTEST --random-specs 18 --training-specs 6 --variant-specs 5 --seed 80000
          -k "(brief or not f32) and not every_query and ${few_variants}")
foreach(sm 80 90)
  simulated(sm_${sm}.large sm_${sm} GPUSIM --sms 132 --blocks 0,-1 PYTEST -m large)
endforeach()
simulated(sm_80.no_pools sm_80 GPUSIM --no-memory-pools PYTEST -k "test_cuda_runtime and workspace")
# These three have the same amount of shared memory.
simulated(sm_86 sm_86 PYTEST -m brief --random-specs 5 --training-specs 2 --seed 86000)
foreach(sm 89 120)
  simulated(sm_${sm} sm_${sm} PTXAS PYTEST -m brief --random-specs 2 --training-specs 1
            --seed ${sm}000 -k "not (f32 or wide_heads)")
endforeach()

# The longest start first, so that no core idles at the end.
set_tests_properties(python.cpu python.sm_90 python.sm_80 PROPERTIES COST 1000)

add_test(NAME python.wheel
  COMMAND ${Python_EXECUTABLE} -m pytest -q --tb=short ${PROJECT_SOURCE_DIR}/tests/wheel)
set_tests_properties(python.wheel PROPERTIES ENVIRONMENT ATTNC_BUILD_DIR=${PROJECT_BINARY_DIR})
