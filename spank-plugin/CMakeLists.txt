if(NOT with_plugin)
  return()
endif()

# It is loaded into slurmstepd and Slurm's commands, so it links none of our parts or libraries.
add_library(spank_sgang MODULE helper.cpp plugin.cpp submit_hooks.cpp task_hooks.cpp)
# C++17, since build.sh must work with the compiler that a site has.
set_target_properties(spank_sgang PROPERTIES CXX_STANDARD 17
  PREFIX "" LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_include_directories(spank_sgang SYSTEM PRIVATE "${SLURM_INCLUDE_DIR}")
target_link_options(spank_sgang PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_libraries(spank_sgang PRIVATE ${CMAKE_DL_LIBS})
sgang_place(spank_sgang lib/sgang plugin)
