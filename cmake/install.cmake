# The library quern::quern, and what `cmake --install` gives. It is shared, so that its users link nothing else.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(quern_shared SHARED)
add_library(quern::quern ALIAS quern_shared)
# These folders define what include/quern declares. The linker takes from the others what they use.
foreach(folder formats backends operations text engine)
  target_sources(quern_shared PRIVATE $<TARGET_OBJECTS:quern_${folder}>)
  target_link_libraries(quern_shared PRIVATE quern_${folder})
endforeach()
target_include_directories(quern_shared PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(quern_shared PUBLIC cxx_std_20)
# A user's own CUDA runtime must not meet the one inside.
target_link_options(quern_shared PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL,--no-undefined>")
set_target_properties(quern_shared PROPERTIES
  OUTPUT_NAME quern EXPORT_NAME quern LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  INSTALL_RPATH $ORIGIN/quern)

install(TARGETS quern_shared EXPORT quern INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/quern TYPE INCLUDE)
install(FILES ${bundled_libraries} DESTINATION ${CMAKE_INSTALL_LIBDIR}/quern)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/quern)
install(EXPORT quern NAMESPACE quern:: FILE quernConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(quernConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/quernConfigVersion.cmake DESTINATION ${package_folder})

if(QUERN_PROGRAM)
  set_target_properties(quern PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR}/quern)
  install(TARGETS quern)
endif()
