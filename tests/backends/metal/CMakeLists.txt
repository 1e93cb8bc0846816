quern_test(metal SOURCES backend_test.cc emulator_test.cc USES quern_operations quern_test_support)
target_compile_definitions(metal_test PRIVATE QUERN_KERNELS_FOLDER="${PROJECT_SOURCE_DIR}/src/backends/metal/kernels")
target_compile_options(metal_test PRIVATE -O0)

flatten_metal(faults.metal)
emulate_metal(metal_test faults.metal any -ffast-math)
list_entry_points(metal_test faulty_entry_points)
