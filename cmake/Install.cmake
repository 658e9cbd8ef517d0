# What is installed beside the programs, and the packages.

# sgang_install_filled(TEMPLATE DESTINATION COMPONENT)
#
# Filled in at install, since `cmake --install --prefix` may name another prefix than the build did.
function(sgang_install_filled template destination component)
  install(CODE "
    set(PROJECT_VERSION [[${PROJECT_VERSION}]])
    set(staged_prefix \"\${CMAKE_INSTALL_PREFIX}\")
    cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX NORMALIZE)
    if(DEFINED ENV{SGANG_FINAL_PREFIX})
      set(CMAKE_INSTALL_PREFIX \"\$ENV{SGANG_FINAL_PREFIX}\")
    endif()
    configure_file([[${PROJECT_SOURCE_DIR}/${template}]] [[${PROJECT_BINARY_DIR}/filled/${destination}]]
                   @ONLY NO_SOURCE_PERMISSIONS)
    set(CMAKE_INSTALL_PREFIX \"\${staged_prefix}\")" COMPONENT ${component})
  cmake_path(GET destination PARENT_PATH directory)
  install(FILES "${PROJECT_BINARY_DIR}/filled/${destination}" DESTINATION "${directory}"
          COMPONENT ${component})
endfunction()

sgang_install_filled(modulefiles/sgang.tcl.in share/modulefiles/sgang/${PROJECT_VERSION} main)
sgang_install_filled(modulefiles/sgang.lua.in share/modulefiles/sgang/${PROJECT_VERSION}.lua main)
sgang_install_filled(docs/sgang.1.in share/man/man1/sgang.1 main)
sgang_install_filled(spank-plugin/plugstack.conf.in share/sgang/plugstack.conf plugin)

set(schema "${PROJECT_BINARY_DIR}/share/sgang/job.schema.json")
add_custom_command(OUTPUT "${schema}" COMMAND sgang keys --schema > "${schema}" DEPENDS sgang VERBATIM)
add_custom_target(schema ALL DEPENDS "${schema}")
add_dependencies(programs schema)

# The build tree gets a link to it.
function(sgang_install_linked source destination)
  cmake_path(GET destination PARENT_PATH directory)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${directory}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${source}" "${PROJECT_BINARY_DIR}/${destination}" SYMBOLIC)
  if(IS_DIRECTORY "${PROJECT_SOURCE_DIR}/${source}")
    install(DIRECTORY "${source}/" DESTINATION "${destination}" COMPONENT main PATTERN __pycache__ EXCLUDE
            PATTERN stand-in.* EXCLUDE)
  else()
    install(FILES "${source}" DESTINATION "${directory}" COMPONENT main)
  endif()
endfunction()
sgang_install_linked(job-templates share/sgang/job-templates)
sgang_install_linked(model-template share/sgang/model-template)
sgang_install_linked(engine/model/model.h include/sgang/model.h)
sgang_install_linked(engine/capi/sgang.h include/sgang/sgang.h)
sgang_install_linked(engine/capi/named.h include/sgang/named.h)
sgang_install_linked(engine/python/sgang share/sgang/python/sgang)
sgang_install_linked(launcher/rank/startup share/sgang/python/_sgang_startup)
install(PROGRAMS launcher/rank/startup/stand-in.sh launcher/rank/startup/stand-in.bash
        DESTINATION share/sgang/python/_sgang_startup COMPONENT main)
sgang_install_linked(cmake/sgangConfig.cmake lib/cmake/sgang/sgangConfig.cmake)

install(FILES "${schema}" DESTINATION share/sgang COMPONENT main)
install(FILES launcher/cli/completion.bash RENAME sgang
        DESTINATION share/bash-completion/completions COMPONENT main)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/sgang COMPONENT main)
install(DIRECTORY docs DESTINATION share/doc/sgang COMPONENT main FILES_MATCHING PATTERN "*.md" PATTERN "*.png")

# The plugin loads only into the release of Slurm, YY.MM, whose headers it was built with.
file(STRINGS "${SLURM_INCLUDE_DIR}/slurm/slurm_version.h" slurm REGEX "define SLURM_VERSION_NUMBER")
string(REGEX MATCH "0x[0-9a-fA-F]+" slurm "${slurm}")
math(EXPR slurm_year "${slurm} >> 16")
math(EXPR slurm_month "(${slurm} >> 8) & 255")
math(EXPR slurm_next "${slurm_month} + 1")

set(CPACK_PACKAGE_CONTACT "The sgang developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed training for Slurm clusters")
set(CPACK_PACKAGE_FILE_NAME "sgang-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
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
