# What differs in the tree that `./dev package` builds for any x86-64 Linux. tools/bundle.py then
# puts the libraries beside it.

# Libraries that are loaded into a user's Python must not need a newer C++ library than it has, or
# bring one in. So they link their own, which they do not export, and fmt's library is not used.
add_library(sgang::fmt ALIAS fmt::fmt-header-only)
foreach(kind SHARED MODULE)
  string(APPEND CMAKE_${kind}_LINKER_FLAGS " -static-libstdc++ -Wl,--exclude-libs,ALL")
endforeach()

# sgang_import_at_run_time(LIBRARY PATTERN PART)
#
# Makes sgang_PART call LIBRARY through comm/loader, which picks the site's copy or ours. The functions
# are those that the part's archive refers to and whose names match PATTERN.
function(sgang_import_at_run_time library pattern part)
  set(stubs "${CMAKE_CURRENT_BINARY_DIR}/${library}_stubs.cpp")
  set(script "${PROJECT_SOURCE_DIR}/cmake/WriteStubs.cmake")
  add_custom_command(OUTPUT "${stubs}" DEPENDS sgang_${part} "${script}" VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DARCHIVE=$<TARGET_FILE:sgang_${part}>"
            "-DLIBRARY=${library}" "-DPATTERN=${pattern}" "-DOUTPUT=${stubs}" -P "${script}")
  add_library(sgang_${library}_stubs STATIC "${stubs}")
  set_target_properties(sgang_${library}_stubs PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(sgang_${library}_stubs PRIVATE sgang_loader)
  target_include_directories(sgang_${part} SYSTEM PRIVATE ${${library}_INCLUDE_DIRS})
  target_link_libraries(sgang_${part} INTERFACE $<LINK_ONLY:sgang_${library}_stubs>)
endfunction()
