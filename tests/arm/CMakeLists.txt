# The CPU backend and its tests, cross-compiled for NEON with dot products and run under qemu: make arm
# It is a project of its own, because the rest of Quern needs libraries that Debian has no cross packages for.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CXX_FLAGS "-march=armv8.2-a+dotprod -O1")
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu)
project(quern_arm LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

# The host's headers of these two need no library.
find_path(HWY_INCLUDE_DIR hwy/highway.h REQUIRED
  HINTS ${PROJECT_SOURCE_DIR}/.deps/include ${PROJECT_BINARY_DIR}/../_deps/highway-src)
add_library(hwy::hwy INTERFACE IMPORTED)
target_include_directories(hwy::hwy INTERFACE ${HWY_INCLUDE_DIR})
target_compile_definitions(hwy::hwy INTERFACE HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC)
add_library(fmt::fmt INTERFACE IMPORTED)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
find_package(Threads REQUIRED)
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)

include(${PROJECT_SOURCE_DIR}/cmake/targets.cmake)
foreach(folder formats gguf backends operations selftest)
  add_subdirectory(${PROJECT_SOURCE_DIR}/src/${folder} ${folder})
endforeach()

enable_testing()
add_subdirectory(../backends/cpu cpu_test)
add_executable(arm_selftest selftest_main.cc)
target_link_libraries(arm_selftest PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,quern_selftest>)
add_test(NAME selftest COMMAND arm_selftest)
