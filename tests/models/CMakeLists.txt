quern_test(models
  SOURCES build_plan_test.cc hub_test.cc huggingface_test.cc loopback_server.cc quantize_test.cc tiny_repository.cc
  USES quern_models)
