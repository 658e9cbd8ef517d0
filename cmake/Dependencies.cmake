# Finds the libraries. Each has a NAME_FOUND, from which Optional.cmake decides what is built.

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)

# sgang_find(NAME HEADER [LIBRARY name] [PATH_SUFFIXES folders...]) makes the target NAME, for a
# library that has no package of its own.
function(sgang_find name header)
  cmake_parse_arguments(PARSE_ARGV 2 find "" LIBRARY PATH_SUFFIXES)
  find_path(${name}_INCLUDE_DIR ${header} PATH_SUFFIXES ${find_PATH_SUFFIXES})
  if(find_LIBRARY)
    find_library(${name}_LIBRARY ${find_LIBRARY})
  endif()
  if(${name}_INCLUDE_DIR AND (${name}_LIBRARY OR NOT find_LIBRARY))
    add_library(sgang::${name} INTERFACE IMPORTED)
    target_include_directories(sgang::${name} INTERFACE "${${name}_INCLUDE_DIR}")
    target_link_libraries(sgang::${name} INTERFACE ${${name}_LIBRARY})
    set(${name}_FOUND ON PARENT_SCOPE)
  endif()
endfunction()

# Every part needs these five.
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
sgang_find(utfcpp utf8.h PATH_SUFFIXES utf8cpp)
if(NOT utfcpp_FOUND)
  message(FATAL_ERROR "sgang needs utfcpp, and utf8.h was not found")
endif()

find_package(CLI11 QUIET)
find_package(OpenMP QUIET COMPONENTS CXX)
pkg_check_modules(icu QUIET IMPORTED_TARGET icu-uc)
pkg_check_modules(isal QUIET IMPORTED_TARGET libisal)
pkg_check_modules(pmix QUIET IMPORTED_TARGET pmix)
pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx>=1.13)
pkg_check_modules(yaml QUIET IMPORTED_TARGET yaml-cpp)
sgang_find(protozero protozero/pbf_writer.hpp)
sgang_find(CSV csv.h LIBRARY csv)
# oneDNN's own CMake package asks for OpenCL's headers, which the CPU path does not need.
sgang_find(DNNL oneapi/dnnl/dnnl.hpp LIBRARY dnnl)
sgang_find(SLURM slurm/spank.h)

# Only a build by Meson, as Debian's, has a file for pkg-config. CMake's has a package, and the
# header alone is the whole library too.
pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib)
if(httplib_FOUND)
  set(httplib_target PkgConfig::httplib)
  # A newer header's thread pool calls it, and that file names it only for static links.
  if("-DCPPHTTPLIB_OPENSSL_SUPPORT" IN_LIST httplib_CFLAGS)
    list(APPEND httplib_target crypto)
  endif()
else()
  find_package(httplib CONFIG QUIET)
  set(httplib_target httplib::httplib)
endif()
if(NOT httplib_FOUND)
  sgang_find(httplib httplib.h)
  set(httplib_target sgang::httplib)
endif()

# Only their headers: Open MPI and NCCL are loaded at run time.
pkg_check_modules(ompi QUIET ompi-c)
if(NOT CMAKE_CROSSCOMPILING)
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
endif()
include(CMakeDependentOption)
cmake_dependent_option(SGANG_CUDA "Build the code for GPUs" ON CMAKE_CUDA_COMPILER OFF)
if(SGANG_CUDA)
  if(NOT SGANG_SANITIZE)
    # The driver compiles the first for any GPU that the others do not fit.
    set(CMAKE_CUDA_ARCHITECTURES "75-virtual;80-real;90-real" CACHE STRING "GPUs to compile for")
    enable_language(CUDA)
  endif()
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()

if(SGANG_TESTS)
  find_package(Catch2 QUIET)
  find_package(ZLIB QUIET)
endif()
