quern_test(cpu
  SOURCES
    executor_test.cc kernels_test.cc products_test.cc system_test.cc

    attention_kernels_test.cc

    row_kernels_test.cc
  USES quern_cpu quern_gguf quern_test_support)

# The conformance suite itself takes the fastest instruction set. These run it on the slower ones too.
foreach(target avx512 avx2 portable)
  add_test(NAME cpu_conformance_${target} COMMAND backends_test --gtest_filter=*cpu* --gtest_brief=1)
  set_tests_properties(cpu_conformance_${target} PROPERTIES
    ENVIRONMENT QUERN_CPU_TARGET=${target}
    SKIP_REGULAR_EXPRESSION "CPU target '${target}' is not one that this processor runs")
endforeach()
