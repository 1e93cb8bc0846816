quern_library(benchmark
  SOURCES attention_workloads.cc bench.cc data.cc product_workloads.cc row_workloads.cc
  USES quern_operations quern_test_support)
target_compile_options(quern_benchmark PRIVATE $<$<CONFIG:Release>:-O1>)
