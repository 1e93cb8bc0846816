# What the backends share. The conformance suite, in src/selftest, tests the backends themselves.
quern_test(devices
  SOURCES devices_test.cc host_sampler_test.cc reference_test.cc
  USES quern_selftest)

add_subdirectory(cpu)
if(QUERN_METAL_EMULATOR)
  add_subdirectory(metal)
endif()
