sgang_part(capi . USES sgang_step sgang_metrics PRIVATE ${CMAKE_DL_LIBS})
file(GLOB edge CONFIGURE_DEPENDS link/*api.cpp)
add_library(sgang_capi_edge OBJECT ${edge})
# For the order of samples, which is two headers and no code.
target_include_directories(sgang_capi_edge PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sgang_capi_edge PUBLIC sgang_capi)

function(sgang_library target name source)
  add_library(${target} SHARED ${source})
  target_link_libraries(${target} PRIVATE sgang_capi_edge ${ARGN})
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/link/exports.map")
  # A wheel has the small libraries that these need beside them. It takes them from the build tree,
  # whose own run path would end in an empty entry: the current directory.
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
  add_dependencies(libraries ${target})
endfunction()

add_custom_target(libraries)
add_dependencies(programs libraries)
sgang_library(libsgang_alone sgang_alone link/alone.cpp)
target_link_options(libsgang_alone PRIVATE LINKER:--as-needed)
if(TARGET sgang_network)
  sgang_library(libsgang sgang link/networked.cpp sgang_network)
  # It names every library of UCX. Those that only another named would be looked for in the program's
  # run path first, and conda's Python would mix its own release into ours.
  target_link_options(libsgang PRIVATE LINKER:--no-as-needed,--enable-new-dtags)
  sgang_place(libsgang lib main)
endif()
if(TARGET sgang_cuda_module)
  add_dependencies(libraries sgang_cuda_module)
endif()

foreach(part base cuda comm fabric ucx nccl mpi protocol bootstrap config checkpoint metrics network step
        capi capi_edge)
  if(TARGET sgang_${part})
    set_target_properties(sgang_${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    # Otherwise a call within a part could not be inlined.
    target_compile_options(sgang_${part} PRIVATE -fno-semantic-interposition)
  endif()
endforeach()
