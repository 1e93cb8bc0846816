quern_test(formats SOURCES formats_test.cc USES quern_test_support hwy::hwy)
