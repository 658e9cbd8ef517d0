cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH parent)
cmake_path(GET parent PARENT_PATH root)

# CUDA's runtime is linked in, and itself loads the driver when it is first called.
function(sgang_cuda_module target name)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static UNITY_BUILD OFF)
  target_include_directories(${target} PRIVATE "${root}")
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endfunction()

sgang_cuda_module(sgang_cuda_module sgang_cuda kernels.cu runtime.cpp)

# A module of its own, so that the collectives need neither library.
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
find_library(CUDNN_LIBRARY cudnn HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
find_library(CUBLASLT_LIBRARY cublasLt HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUBLASLT_LIBRARY)
  sgang_cuda_module(sgang_cuda_compute sgang_cuda_compute teams.cu strips.cu products.cpp
                    convolutions.cpp gpu_compute.cpp ../api/compute.cpp ../api/convolution.cpp)
  target_include_directories(sgang_cuda_compute SYSTEM PRIVATE "${CUDNN_INCLUDE_DIR}")
  target_link_libraries(sgang_cuda_compute PRIVATE "${CUBLASLT_LIBRARY}" "${CUDNN_LIBRARY}")
  target_link_options(sgang_cuda_compute PRIVATE LINKER:--no-undefined)

  # Headers alone, from pip's nvidia-cudnn-frontend or a package of the same project.
  file(GLOB from_pip "${root}/build/venv/lib/python3*/site-packages/include")
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend/graph_interface.h
            HINTS ${from_pip} "${CUDNN_INCLUDE_DIR}" NO_CMAKE_FIND_ROOT_PATH)
  if(CUDNN_FRONTEND_INCLUDE_DIR)
    target_sources(sgang_cuda_compute PRIVATE attention.cpp)
    target_include_directories(sgang_cuda_compute SYSTEM PRIVATE "${CUDNN_FRONTEND_INCLUDE_DIR}")
    set_source_files_properties(attention.cpp PROPERTIES
      COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O1)
  else()
    target_sources(sgang_cuda_compute PRIVATE no_attention.cpp)
    message(NOTICE "sgang: leaving out fused attention on GPUs, for lack of cuDNN's front end")
  endif()
else()
  message(NOTICE "sgang: leaving out the engine's training on GPUs, for lack of cuBLASLt or cuDNN")
endif()
