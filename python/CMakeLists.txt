# Builds the package into <build>/python/quern, from where it can be imported. pip installs the component `python`.
nanobind_add_module(quern_python NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/arrays.cc bindings/attention.cc bindings/call.cc bindings/chat.cc bindings/files.cc bindings/model.cc
  bindings/module.cc bindings/products.cc bindings/rows.cc)
target_include_directories(quern_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(quern_python PRIVATE quern_engine quern_operations)
# PyTorch's CUDA runtime must not meet the one inside.
target_link_options(quern_python PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
set_source_files_properties(bindings/module.cc PROPERTIES COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")

set(package ${CMAKE_CURRENT_BINARY_DIR}/quern)
set_target_properties(quern_python PROPERTIES
  OUTPUT_NAME _quern LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN)
foreach(name __init__.py _quern.pyi _types.pyi py.typed torch.py)
  configure_file(quern/${name} ${package}/${name} COPYONLY)
endforeach()

install(TARGETS quern_python DESTINATION quern COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${bundled_libraries} DESTINATION quern COMPONENT python EXCLUDE_FROM_ALL)
