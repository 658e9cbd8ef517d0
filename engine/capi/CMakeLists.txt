sgang_part(capi . USES sgang_step sgang_metrics PRIVATE ${CMAKE_DL_LIBS})
add_library(sgang_capi_edge OBJECT link/api.cpp)
# For the order of samples, which is two headers and no code.
target_include_directories(sgang_capi_edge PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sgang_capi_edge PUBLIC sgang_capi)

function(sgang_library target name source)
  add_library(${target} SHARED ${source})
  target_link_libraries(${target} PRIVATE sgang_capi_edge ${ARGN})
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/link/exports.map,--as-needed")
  # A wheel has the small libraries that these need beside them.
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1 BUILD_RPATH "$ORIGIN"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
  add_dependencies(libraries ${target})
endfunction()

add_custom_target(libraries)
add_dependencies(programs libraries)
sgang_library(libsgang_alone sgang_alone link/alone.cpp)
if(TARGET sgang_network)
  sgang_library(libsgang sgang link/networked.cpp sgang_network)
  sgang_place(libsgang lib main)
endif()
if(TARGET sgang_cuda_module)
  add_dependencies(libraries sgang_cuda_module)
endif()

foreach(part base cuda comm fabric ucx nccl protocol bootstrap config checkpoint metrics network step
        capi capi_edge)
  if(TARGET sgang_${part})
    set_target_properties(sgang_${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    # Otherwise a call within a part could not be inlined.
    target_compile_options(sgang_${part} PRIVATE -fno-semantic-interposition)
  endif()
endforeach()
