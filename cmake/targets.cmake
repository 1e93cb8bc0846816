add_library(quern_common INTERFACE)
target_include_directories(quern_common INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(quern_common INTERFACE fmt::fmt)
target_compile_definitions(quern_common INTERFACE $<$<BOOL:${QUERN_FEW_FORMATS}>:QUERN_FEW_FORMATS>)
target_compile_options(quern_common INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)

# One folder of src/ as the static library quern_<name>.
function(quern_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES" ${ARGN})
  add_library(quern_${name} STATIC ${arg_SOURCES})
  target_link_libraries(quern_${name} PUBLIC quern_common ${arg_USES})
endfunction()

# The GoogleTest program <name>_test.
function(quern_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main)
  include(GoogleTest)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST)
endfunction()
