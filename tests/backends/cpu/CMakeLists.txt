quern_test(cpu
  SOURCES
    executor_test.cc kernels_test.cc products_test.cc system_test.cc

    attention_kernels_test.cc

    row_kernels_test.cc
  USES quern_cpu quern_gguf quern_test_support)
