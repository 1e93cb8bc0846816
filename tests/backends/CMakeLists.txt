# The conformance suite, which holds every device to the reference, and the tests of what the backends share.
quern_test(backends
  SOURCES batches_test.cc draws_test.cc extremes_test.cc plans_test.cc tolerance.cc trial.cc
          devices_test.cc host_sampler_test.cc reference_test.cc
  USES quern_backends quern_test_support)

add_subdirectory(cpu)
