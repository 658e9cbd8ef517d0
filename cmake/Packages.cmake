# The .deb packages and the plain tarball, for the system that they are built on.

if(NOT with_plugin OR NOT with_command)
  return()
endif()

# The plugin loads only into the release of Slurm, YY.MM, whose headers it was built with.
set(header "${SLURM_INCLUDE_DIR}/slurm/slurm_version.h")
if(NOT EXISTS "${header}")
  set(header "${SLURM_INCLUDE_DIR}/slurm/slurm.h")
endif()
file(STRINGS "${header}" slurm REGEX "define SLURM_VERSION_NUMBER")
string(REGEX MATCH "0x[0-9a-fA-F]+" slurm "${slurm}")
math(EXPR slurm_year "${slurm} >> 16")
math(EXPR slurm_month "(${slurm} >> 8) & 255")
math(EXPR slurm_next "${slurm_month} + 1")

set(CPACK_PACKAGE_CONTACT "The sgang developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed training for Slurm clusters")
set(CPACK_PACKAGE_FILE_NAME "sgang-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_COMPONENTS_ALL main plugin)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME sgang)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The sgang command, its training engine, and job templates.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "slurm-client, sgang-spank-plugin")
set(CPACK_DEBIAN_PLUGIN_PACKAGE_NAME sgang-spank-plugin)
set(CPACK_DEBIAN_PLUGIN_DESCRIPTION "Adds sgang's options to srun, sbatch and salloc.")
set(CPACK_DEBIAN_PLUGIN_PACKAGE_DEPENDS "sgang (= ${PROJECT_VERSION})")
# Not Depends, since many sites build Slurm themselves.
set(CPACK_DEBIAN_PLUGIN_PACKAGE_BREAKS
    "slurm-wlm-basic-plugins (<< ${slurm_year}.${slurm_month}), slurm-wlm-basic-plugins (>= ${slurm_year}.${slurm_next})")
include(CPack)
