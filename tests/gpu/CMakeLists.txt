add_library(training-checks STATIC training.cpp)
target_link_libraries(training-checks PUBLIC sgang_zoo sgang_onednn sgang_optimizer)

if(TARGET sgang_cuda_compute)
  add_executable(gpu-check check.cpp)
  target_link_libraries(gpu-check PRIVATE comm-suite sgang_nccl training-checks)
  add_dependencies(gpu-check sgang_cuda_module sgang_cuda_compute)
endif()
