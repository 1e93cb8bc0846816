quern_test(selftest SOURCES case_test.cc USES quern_selftest)

function(add_selftest name cpu_target)
  add_test(NAME selftest_${name} COMMAND quern selftest ${ARGN})
  set_tests_properties(selftest_${name} PROPERTIES
    ENVIRONMENT QUERN_CPU_TARGET=${cpu_target}
    SKIP_REGULAR_EXPRESSION "is not one that this processor runs;no NVIDIA GPU;has no CUDA backend;compute capability")
endfunction()

add_selftest(cuda "" --device cuda)
# The huge cases take gigabytes, and their indexing is the same for each instruction set.
add_selftest(cpu_huge "" --device cpu --filter huge)
foreach(target avx512-vnni avx512 avx2 neon-dot portable)
  add_selftest(cpu_${target} ${target} --device cpu --skip huge)
endforeach()
# The reference, on any strides and types, against itself on dense doubles.
add_selftest(reference "" --device reference --cases 6 --skip huge,Plan)
