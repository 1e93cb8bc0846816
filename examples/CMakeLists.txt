# Builds against an installed Quern: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(quern_examples LANGUAGES CXX)

if(NOT TARGET quern::quern)  # Quern's own build has it already
  find_package(quern 0.1 REQUIRED)
endif()

foreach(name chat generate operations)
  add_executable(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE quern::quern)
endforeach()
