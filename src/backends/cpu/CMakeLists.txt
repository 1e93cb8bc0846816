quern_library(cpu
  SOURCES attention.cc cpu_executor.cc kernels.cc kv_cache.cc memory.cc projector.cc thread_count.cc thread_pool.cc
          weights.cc
  USES quern_formats quern_host_sampler hwy::hwy Threads::Threads)
# Kernels agree to the bit only if the compiler fuses no multiplication and addition on its own.
target_compile_options(quern_cpu PRIVATE -ffp-contract=off)
# GCC would otherwise put off a block's additions until all of its products are made, and spill those.
set_source_files_properties(kernels.cc PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc;-fno-tree-ter>")
