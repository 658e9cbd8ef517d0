# CUDA's runtime is linked in, and itself loads the driver when it is first called.
add_library(sgang_cuda_module MODULE kernels.cu runtime.cpp)
set_target_properties(sgang_cuda_module PROPERTIES
  OUTPUT_NAME sgang_cuda CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static UNITY_BUILD OFF)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH parent)
cmake_path(GET parent PARENT_PATH root)
target_include_directories(sgang_cuda_module PRIVATE "${root}")
target_include_directories(sgang_cuda_module SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
