sgang_part(capi . USES sgang_step sgang_metrics PRIVATE ${CMAKE_DL_LIBS})
file(GLOB edge CONFIGURE_DEPENDS link/*api.cpp)
add_library(sgang_capi_edge OBJECT ${edge})
# For the order of samples, which is two headers and no code.
target_include_directories(sgang_capi_edge PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sgang_capi_edge PUBLIC sgang_capi)

function(sgang_library target name component source)
  add_library(${target} SHARED ${source})
  target_link_libraries(${target} PRIVATE sgang_capi_edge ${ARGN})
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/link/exports.map")
  # A wheel has the small libraries that these need beside them. The build tree's own run path would
  # end in an empty entry: the current directory.
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  sgang_place(${target} lib ${component})
endfunction()

# For a wheel on a machine that has no UCX or PMIx.
sgang_library(libsgang_alone sgang_alone alone link/alone.cpp)
target_link_options(libsgang_alone PRIVATE LINKER:--as-needed)
if(TARGET sgang_network)
  sgang_library(libsgang sgang main link/networked.cpp sgang_network)
  # It names every library of UCX. Those that only another named would be looked for in the program's
  # run path first, and conda's Python would mix its own release into ours.
  target_link_options(libsgang PRIVATE LINKER:--no-as-needed,--enable-new-dtags)
endif()

foreach(part base cuda comm fabric ucx nccl mpi protocol bootstrap config checkpoint metrics network step
        capi capi_edge)
  if(TARGET sgang_${part})
    set_target_properties(sgang_${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    # Otherwise a call within a part could not be inlined.
    target_compile_options(sgang_${part} PRIVATE -fno-semantic-interposition)
  endif()
endforeach()
