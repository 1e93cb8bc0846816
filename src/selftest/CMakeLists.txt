quern_library(test_support SOURCES random_plan.cc random_weights.cc USES quern_formats)

# Nothing names the tests of plans, so a program that wants them must link the whole archive.
set(plan_tests plans/batches.cc plans/draws.cc plans/experts.cc plans/extremes.cc plans/shapes.cc)
quern_library(selftest
  SOURCES
    selftest.cc plans/tolerance.cc plans/trial.cc ${plan_tests}
    operations/attention_properties.cc operations/block_properties.cc operations/case.cc
    operations/element_properties.cc operations/huge_properties.cc operations/layout.cc
    operations/product_properties.cc operations/product_tolerance.cc operations/properties.cc operations/random.cc
    operations/rig.cc operations/row_properties.cc
  USES quern_operations quern_test_support GTest::gmock)
# These spend their time in other files, and compile much sooner so.
target_compile_options(quern_selftest PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(selftest.cc ${plan_tests} PROPERTIES COMPILE_OPTIONS -O0)
