quern_library(test_support SOURCES random_weights.cc random_plan.cc USES quern_formats hwy::hwy)
target_include_directories(quern_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
