quern_library(gguf SOURCES mapped_file.cc metadata.cc read_gguf.cc shards.cc USES quern_formats)
