# Defines the option QUERN_CUDA, which is off without an nvcc that can compile the kernels.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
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
  else()
    enable_language(CUDA)
  endif()
endif()
