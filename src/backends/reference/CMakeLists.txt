quern_library(reference SOURCES operations.cc reference_executor.cc USES quern_formats quern_host_sampler)
