sgang_part(cuda api PRIVATE ${CMAKE_DL_LIBS})

if(SGANG_CUDA AND NOT SGANG_SANITIZE)
  add_subdirectory(module)
  sgang_place(sgang_cuda_module lib/sgang main)
  if(TARGET sgang_cuda_compute)
    sgang_place(sgang_cuda_compute lib/sgang main)
  endif()
endif()
