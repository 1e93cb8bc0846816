# Defines <name>_version for each line of versions.txt.
file(STRINGS ${PROJECT_SOURCE_DIR}/versions.txt pins REGEX "^[^#]+=")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS versions.txt)
foreach(pin ${pins})
  string(REGEX MATCH "^(.+)[>=]=(.+)$" pin ${pin})
  set(${CMAKE_MATCH_1}_version ${CMAKE_MATCH_2})
endforeach()

find_package(Threads REQUIRED)
find_package(fmt ${fmt_version} REQUIRED)
find_package(nlohmann_json ${nlohmann_json_version} REQUIRED)
find_package(CLI11 ${CLI11_version} REQUIRED)
find_package(CURL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
find_library(UNISTRING_LIBRARY unistring REQUIRED)
add_library(unistring SHARED IMPORTED)
file(REAL_PATH ${UNISTRING_LIBRARY} unistring_file)
set_target_properties(unistring PROPERTIES IMPORTED_LOCATION ${unistring_file})
find_package(GTest REQUIRED)

# The rest are in .deps if scripts/setup.sh had a conda client. If not, they are fetched.
list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.deps)
include(FetchContent)

# Gives <name>_SOURCE_DIR, and leaves the project's own CMake files unread.
macro(fetch_release name repository tag)
  message(NOTICE "Using ${name} ${tag} from github.com/${repository}")
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON GIT_SUBMODULES ""
    UPDATE_DISCONNECTED ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
endmacro()

find_package(hwy ${libhwy_version} QUIET)
if(NOT hwy_FOUND)
  fetch_release(highway google/highway ${libhwy_version})
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  add_subdirectory(${highway_SOURCE_DIR} ${highway_BINARY_DIR} EXCLUDE_FROM_ALL SYSTEM)
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(indicators ${indicators_version} QUIET)
if(NOT indicators_FOUND)
  fetch_release(indicators p-ranav/indicators v${indicators_version})
  add_subdirectory(${indicators_SOURCE_DIR} ${indicators_BINARY_DIR} EXCLUDE_FROM_ALL SYSTEM)
endif()

if(QUERN_CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90_gmma.hpp)
  if(NOT CUTLASS_INCLUDE_DIR)
    fetch_release(cutlass NVIDIA/cutlass v${cutlass_version})
    set(CUTLASS_INCLUDE_DIR ${cutlass_SOURCE_DIR}/include)
  endif()
endif()

# The shared libraries that another machine is likely to lack go beside the programs, so that bin/ can be copied.
set(CMAKE_BUILD_RPATH $ORIGIN)
foreach(library fmt::fmt hwy::hwy unistring)
  get_target_property(type ${library} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    get_target_property(location ${library} LOCATION)
    string(REGEX REPLACE "(\\.so\\.[0-9]+).*" "\\1" by_soname ${location})
    file(COPY ${by_soname} DESTINATION ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} FOLLOW_SYMLINK_CHAIN)
  endif()
endforeach()
