quern_library(metal
  SOURCES
    attention.cc backend.cc encoder.cc executor.cc gpu.cc layers.cc operations.cc products.cc rows.cc self_check.cc
    workbench.cc
  USES quern_formats quern_host_sampler quern_reference)
set_source_files_properties(backend.cc PROPERTIES
  COMPILE_DEFINITIONS "QUERN_METAL=$<BOOL:${QUERN_METAL}>;QUERN_METAL_EMULATOR=$<BOOL:${QUERN_METAL_EMULATOR}>")
# These only describe work, and compile much sooner so.
target_compile_options(quern_metal PRIVATE $<$<CONFIG:Release>:-O1>)

if(QUERN_METAL OR QUERN_METAL_EMULATOR)
  flatten_metal(kernels/library.metal)
  flatten_metal(kernels/format_library.metal)

  # The names in AllFormats, of which the short list comes first.
  set(list_file ${PROJECT_SOURCE_DIR}/src/formats/formats.h)
  file(READ ${list_file} text)
  string(REGEX MATCHALL "FormatList<[A-Z][^>]*>" lists "${text}")
  if(QUERN_FEW_FORMATS)
    list(GET lists 0 formats)
  else()
    list(GET lists 1 formats)
  endif()
  string(REGEX MATCHALL "[A-Z][A-Z0-9_]+" formats "${formats}")
endif()

if(QUERN_METAL)
  file(READ ${CMAKE_CURRENT_BINARY_DIR}/library.metal library)
  file(READ ${CMAKE_CURRENT_BINARY_DIR}/format_library.metal format_library)
  configure_file(sources.cc.in sources.cc @ONLY)
  target_sources(quern_metal PRIVATE apple_gpu.mm ${CMAKE_CURRENT_BINARY_DIR}/sources.cc)
  set_source_files_properties(apple_gpu.mm PROPERTIES COMPILE_OPTIONS "-fobjc-arc;-Wall;-Wextra;-Wno-missing-field-initializers")
  target_link_libraries(quern_metal PRIVATE "-framework Foundation" "-framework Metal")

  # Apple's compiler on every library, which needs Xcode but no GPU.
  set(check xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math -Wno-c++17-extensions -c)
  set(commands COMMAND ${check} library.metal -o library.air)
  foreach(format ${formats})
    list(APPEND commands COMMAND ${check} -DQUERN_BLOCK=${format} format_library.metal -o ${format}.air)
  endforeach()
  add_custom_target(metal_kernels ${commands} VERBATIM)
endif()

if(QUERN_METAL_EMULATOR)
  emulate_metal(quern_metal library.metal any)
  foreach(format ${formats})
    emulate_metal(quern_metal format_library.metal ${format} -DQUERN_BLOCK=${format})
  endforeach()
  list_entry_points(quern_metal entry_points)
  target_sources(quern_metal PRIVATE emulator/emulator.cc emulator/guarded_memory.cc emulator/threadgroup.cc)
  target_link_libraries(quern_metal PRIVATE quern_cpu)
  # Sanitizers and shadow stacks can't follow its switches.
  set_source_files_properties(emulator/threadgroup.cc PROPERTIES
    COMPILE_OPTIONS "-O3;-fno-sanitize=all;-fcf-protection=none")
endif()
