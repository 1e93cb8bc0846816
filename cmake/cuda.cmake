# Defines the option QUERN_CUDA, which is off without an nvcc that can compile the kernels.
set(CMAKE_CUDA_ARCHITECTURES OFF)  # it can't say "this machine code from that PTX"
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the programs start without a driver
option(QUERN_CUDA "Build the CUDA backend, if nvcc can" ON)

if(QUERN_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin)
  if(CMAKE_CUDA_COMPILER)
    execute_process(
      COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -arch=sm_90a -ptx -x cu /dev/null -o ${PROJECT_BINARY_DIR}/probe.ptx
      RESULT_VARIABLE failed ERROR_VARIABLE reason)
  else()
    set(failed ON)
    set(reason "nvcc was not found")
  endif()
  if(failed)
    message(NOTICE "Building without CUDA: ${reason}")
    set(QUERN_CUDA OFF)
    return()
  endif()
  enable_language(CUDA)

  set(architectures 80 90a ptx)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 120)
  endif()
  set(QUERN_CUDA_ARCHITECTURES ${architectures} CACHE STRING
    "90a is Hopper's kernels. Other numbers are the portable ones, and ptx lets the driver compile those for any card")
  foreach(architecture ${QUERN_CUDA_ARCHITECTURES})
    if(architecture STREQUAL 90a)
      list(APPEND QUERN_CUDA_CODE -gencode=arch=compute_90a,code=sm_90a)
    elseif(architecture STREQUAL ptx)
      list(APPEND QUERN_CUDA_CODE -gencode=arch=compute_80,code=compute_80)
    else()
      list(APPEND QUERN_CUDA_CODE -gencode=arch=compute_80,code=sm_${architecture})
    endif()
  endforeach()
endif()
