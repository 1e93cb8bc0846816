quern_library(gguf SOURCES mapped_file.cc metadata.cc read_gguf.cc USES quern_formats)
