quern_test(engine SOURCES engine_test.cc session_test.cc USES quern_engine quern_test_support)
