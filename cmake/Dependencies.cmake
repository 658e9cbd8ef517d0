find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(deflate REQUIRED IMPORTED_TARGET libdeflate)
pkg_check_modules(icu REQUIRED IMPORTED_TARGET icu-uc)
pkg_check_modules(pmix REQUIRED IMPORTED_TARGET pmix)
pkg_check_modules(ucx REQUIRED IMPORTED_TARGET ucx)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)

# oneDNN's own CMake package asks for OpenCL's headers, which the CPU path does not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
add_library(onednn UNKNOWN IMPORTED)
set_target_properties(onednn PROPERTIES
  IMPORTED_LOCATION "${DNNL_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${DNNL_INCLUDE_DIR}")

find_path(SLURM_INCLUDE_DIR slurm/spank.h REQUIRED)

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
