cmake_minimum_required(VERSION 3.25)
project(quern VERSION 0.1.0 LANGUAGES CXX)

option(QUERN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(QUERN_TESTS "Build the tests" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(QUERN_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS")
endif()

include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

foreach(folder formats gguf backends models text engine cli)
  add_subdirectory(src/${folder})
endforeach()

if(QUERN_TESTS)
  enable_testing()
  foreach(folder support formats gguf backends models text engine)
    add_subdirectory(tests/${folder})
  endforeach()
endif()
