quern_library(operations
  SOURCES arguments.cc attention.cc footprint.cc products.cc rows.cc
  USES quern_backends)
