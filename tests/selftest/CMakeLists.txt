quern_test(selftest SOURCES case_test.cc USES quern_selftest)

function(add_selftest name cpu_target)
  add_test(NAME selftest_${name} COMMAND quern selftest ${ARGN})
  set_tests_properties(selftest_${name} PROPERTIES
    ENVIRONMENT QUERN_CPU_TARGET=${cpu_target}
    SKIP_REGULAR_EXPRESSION "is not one that this processor runs;no NVIDIA GPU;no Apple GPU;has no CUDA backend;compute capability")
endfunction()

add_selftest(cuda "" --device cuda)
# The huge cases take gigabytes, and their indexing is the same for each instruction set.
add_selftest(cpu_huge "" --device cpu --filter huge)
foreach(target avx512-vnni avx512 avx2 neon-dot portable)
  add_selftest(cpu_${target} ${target} --device cpu --skip huge)
endforeach()
if(QUERN_METAL)
  add_selftest(metal "" --device metal)
endif()
if(QUERN_METAL_EMULATOR AND QUERN_SANITIZE)
  # Sanitizers see only the host's code, which a few cases cover.
  add_selftest(metal_emulator "" --device metal-emulator --cases 2 --skip huge,_by_,tied_,mixed_from)
elseif(QUERN_METAL_EMULATOR)
  add_selftest(metal_emulator "" --device metal-emulator --skip huge)
  add_selftest(metal_emulator_huge "" --device metal-emulator --filter huge)
endif()
# The reference, on any strides and types, against itself on dense doubles.
add_selftest(reference "" --device reference --cases 6 --skip huge,Plan)
