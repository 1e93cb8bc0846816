quern_library(test_support SOURCES random_plan.cc random_weights.cc USES quern_formats)

quern_library(selftest
  SOURCES
    selftest.cc
    operations/attention_properties.cc operations/block_properties.cc operations/case.cc
    operations/element_properties.cc operations/layout.cc operations/product_properties.cc
    operations/product_tolerance.cc operations/properties.cc operations/random.cc operations/row_properties.cc
  USES quern_operations quern_test_support GTest::gmock)
target_compile_options(quern_selftest PRIVATE $<$<CONFIG:Release>:-O2>)
