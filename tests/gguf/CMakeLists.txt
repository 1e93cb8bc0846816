quern_test(gguf SOURCES read_gguf_test.cc USES quern_gguf)
