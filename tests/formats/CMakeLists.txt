quern_test(formats SOURCES formats_test.cc USES quern_test_support)

add_executable(dequantize_pipe dequantize_pipe.cc)
target_link_libraries(dequantize_pipe PRIVATE quern_formats)
