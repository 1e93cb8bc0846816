set(decode_kernels
  decode/decode_dense.cu decode/decode_experts.cu decode/decode_pooled.cu decode/decode_quantized_cache.cu)
quern_library(cuda
  SOURCES
    cuda_executor.cc device_model.cc embedding.cu form.cu launch.cc peak_kernels.cu request.cc runtime.cc workbench.cc

    attention/attention_operations.cc attention/prefill_attention.cu attention/store_heads.cu
    attention/wide_attention.cu attention/call_units.cu attention/few_queries.cu attention/many_queries.cu
    attention/store_kv.cu

    ${decode_kernels} decode/decode.cu decode/timeline.cc decode/weight_schedule.cc
    experts/router.cu experts/sort.cu
    prefill/prefill_chain.cc
    products/narrow_product.cu products/operands.cu products/prefill_product.cu products/product_operations.cc
    products/wide_caller.cu products/wide_product.cu
    rows/dequantize.cu rows/elementwise.cu rows/rope.cu rows/row_operations.cc rows/top_k.cu rows/whole_rows.cu
    sampling/sampler.cu
    tiles/pack.cu
    wide/hand_over.cu wide/wide_chain.cc
  USES quern_formats CUDA::cudart_static)
target_include_directories(quern_cuda SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
target_compile_options(quern_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${QUERN_CUDA_CODE} --expt-relaxed-constexpr -Xfatbin=-compress-all>)
set_source_files_properties(${decode_kernels} PROPERTIES COMPILE_DEFINITIONS QUERN_FRESH_THREAD_INDEX)
# CMake before 3.25.2 doesn't know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
