quern_test(operations SOURCES footprint_test.cc refusals_test.cc USES quern_operations)
