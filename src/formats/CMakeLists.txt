quern_library(formats SOURCES formats.cc quantize.cc tensor.cc)
# A fused multiply-add would round a weight differently from its definition.
target_compile_options(quern_formats PRIVATE -ffp-contract=off)
