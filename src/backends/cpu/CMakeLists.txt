quern_library(cpu
  SOURCES
    block_readers.cc control_groups.cc cpu_executor.cc free_memory.cc kernels.cc memory.cc packed_matrix.cc
    product_operations.cc product_queue.cc projector.cc shared_pool.cc targets.cc thread_count.cc
    thread_pool.cc weights.cc

    experts.cc

    attention.cc attention_kernels.cc attention_operations.cc kv_cache.cc page_writer.cc step_attention.cc

    convert.cc rows/dequantize.cc rows/elementwise.cc rows/row_kernels.cc rows/row_operations.cc

    peak_kernels.cc workbench.cc
  USES quern_formats quern_host_sampler hwy::hwy Threads::Threads)
# Kernels agree to the bit only if the compiler fuses no multiplication and addition on its own.
target_compile_options(quern_cpu PRIVATE -ffp-contract=off)
