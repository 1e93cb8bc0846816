quern_library(reference
  SOURCES
    attention_operations.cc elements.cc operations.cc product_operations.cc reference_executor.cc row_operations.cc
  USES quern_formats quern_host_sampler)
