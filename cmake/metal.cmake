# Defines the options QUERN_METAL, for Macs, and QUERN_METAL_EMULATOR, which is off without a clang that can compile it.
include(CMakeDependentOption)
cmake_dependent_option(QUERN_METAL "Build the Metal backend" ON APPLE OFF)
set(QUERN_METAL_EMULATOR AUTO CACHE STRING "Build the Metal emulator: ON, OFF, or AUTO for wherever clang can")

if(QUERN_METAL)
  enable_language(OBJCXX)
  set(CMAKE_OBJCXX_STANDARD 20)
endif()

if(QUERN_METAL_EMULATOR)
  find_program(QUERN_METAL_CLANG clang DOC "Compiles Metal kernels for the emulator")
  # Metal is C++14, and its compiler takes a few features of C++17 with a warning. scripts/lint_metal.py limits those.
  set(metal_flags
    -x c++ -std=c++14 -Wno-c++17-extensions -nostdinc -isystem ${PROJECT_SOURCE_DIR}/src/backends/metal/emulator
    -D__METAL_VERSION__=300 -fno-exceptions -fno-rtti -flax-vector-conversions=none -Wall -Wextra
    -Werror=double-promotion -Werror=vla -Wno-unknown-attributes -Wno-unused-const-variable
    -O2 -mavx2 -mfma -mf16c -fno-math-errno -fno-strict-aliasing -fPIC -fvisibility=hidden)
  if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set(reason "it runs only on x86-64 Linux")
  elseif(NOT QUERN_METAL_CLANG)
    set(reason "clang was not found")
  else()
    execute_process(COMMAND ${QUERN_METAL_CLANG} -dumpversion OUTPUT_VARIABLE clang_version)
    if(clang_version VERSION_LESS 15)  # which has no _Float16 on x86
      list(APPEND metal_flags -Xclang -fnative-half-type -Xclang -fallow-half-arguments-and-returns)
    endif()
    set(reason "")
    if(clang_version VERSION_LESS 14)
      set(reason "clang is older than 14")
    endif()
  endif()
  if(reason AND NOT QUERN_METAL_EMULATOR STREQUAL AUTO)
    message(FATAL_ERROR "Can't build the Metal emulator: ${reason}")
  elseif(reason)
    message(NOTICE "Building without the Metal emulator: ${reason}")
    set(QUERN_METAL_EMULATOR OFF)
  endif()
endif()

# Appends a file to `flat`, with the project's files that it includes. `included` has those that are there already.
function(append_with_includes file)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} rest)
  string(REPLACE "#pragma once" "" rest "${rest}")
  # What only the host reads.
  string(REGEX REPLACE "#include \"quern/(format|tensor).h\"" "" rest "${rest}")
  string(APPEND flat "#line 1 \"${name}\"\n")
  set(line 1)
  while(rest MATCHES "#include \"([^\"]+)\"")
    set(directive ${CMAKE_MATCH_0})
    set(other ${CMAKE_MATCH_1})
    string(FIND "${rest}" ${directive} start)
    string(LENGTH ${directive} length)
    string(SUBSTRING "${rest}" 0 ${start} before)
    math(EXPR end "${start} + ${length}")
    string(SUBSTRING "${rest}" ${end} -1 rest)
    string(APPEND flat "${before}")
    string(REGEX REPLACE "[^\n]" "" breaks "${before}")
    string(LENGTH "${breaks}" count)
    math(EXPR line "${line} + ${count}")
    if(NOT other IN_LIST included)
      list(APPEND included ${other})
      if(other MATCHES "^quern/")
        append_with_includes(${PROJECT_SOURCE_DIR}/include/${other})
      else()
        append_with_includes(${PROJECT_SOURCE_DIR}/src/${other})
      endif()
      math(EXPR next "${line} + 1")
      string(APPEND flat "#line ${next} \"${name}\"")
    endif()
  endwhile()
  set(flat "${flat}${rest}" PARENT_SCOPE)
  set(included ${included} PARENT_SCOPE)
endfunction()

# Writes a library as one file in the build folder, since Metal compiles a string. The emulator compiles that file too.
function(flatten_metal source)
  set(flat "")
  set(included "")
  append_with_includes(${CMAKE_CURRENT_SOURCE_DIR}/${source})
  cmake_path(GET source FILENAME name)
  file(CONFIGURE OUTPUT ${name} CONTENT "@flat@" @ONLY)
endfunction()

# Compiles a flattened library, whose kernels' names end in the suffix, into a target. Further arguments are flags.
function(emulate_metal target name suffix)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(object ${name}.${suffix}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${QUERN_METAL_CLANG} ${metal_flags} ${ARGN} -c ${source} -o ${object}
    DEPENDS ${source} ${PROJECT_SOURCE_DIR}/src/backends/metal/emulator/metal_stdlib
    COMMENT "Building ${name} for the emulator: ${suffix}" VERBATIM)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${object})
  file(STRINGS ${source} kernels REGEX "^QUERN_(FORMAT_)?KERNEL\\(")
  list(TRANSFORM kernels REPLACE ".*\\((.*),.*" "\\1_${suffix}")
  set_property(TARGET ${target} APPEND PROPERTY entry_points ${kernels})
endfunction()

# Adds a function that gives all the kernels that emulate_metal() has put in a target.
function(list_entry_points target function)
  get_target_property(names ${target} entry_points)
  list(JOIN names ", " declared)
  list(TRANSFORM names REPLACE ".+" "{\"\\0\", \\0}")
  list(JOIN names ",\n    " table)
  file(CONFIGURE OUTPUT ${function}.cc @ONLY CONTENT [[
#include "backends/metal/emulator/emulator.h"

namespace quern::metal {
extern "C" EntryPoint @declared@;

EntryPoints @function@() {
  static constexpr std::pair<const char*, EntryPoint*> kAll[] = {
    @table@};
  return {std::begin(kAll), std::end(kAll)};
}
}
]])
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${function}.cc)
endfunction()
