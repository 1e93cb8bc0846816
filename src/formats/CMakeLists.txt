quern_library(formats SOURCES formats.cc quantize.cc)
