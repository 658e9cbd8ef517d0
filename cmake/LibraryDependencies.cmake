# What libsgang needs, which is all that pip has to find.

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(isal REQUIRED IMPORTED_TARGET libisal)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# A target for a library that is only headers.
function(sgang_header_library name header)
  find_path(${name}_INCLUDE_DIR ${header} ${ARGN} REQUIRED)
  add_library(${name} INTERFACE IMPORTED)
  target_include_directories(${name} INTERFACE "${${name}_INCLUDE_DIR}")
endfunction()
sgang_header_library(protozero protozero/pbf_writer.hpp)
sgang_header_library(utfcpp utf8.h PATH_SUFFIXES utf8cpp)

# Without these two, pip builds only the library that runs alone.
foreach(name pmix ucx)
  pkg_check_modules(${name} IMPORTED_TARGET ${name})
  if(NOT ${name}_FOUND AND SGANG_LIBRARY_ONLY)
    add_library(PkgConfig::${name} INTERFACE IMPORTED)
  elseif(NOT ${name}_FOUND)
    message(FATAL_ERROR "pkg-config finds no ${name}")
  endif()
endforeach()

# Only their headers: both libraries are loaded at run time. Without one, its back end says so.
pkg_check_modules(ompi QUIET ompi-c)
find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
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
