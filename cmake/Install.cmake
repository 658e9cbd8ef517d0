# What is installed beside the programs.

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
if(with_plugin)
  sgang_install_filled(spank-plugin/plugstack.conf.in share/sgang/plugstack.conf plugin)
endif()

if(with_command AND CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(NOTICE "sgang: leaving out the JSON Schema, for lack of a CMAKE_CROSSCOMPILING_EMULATOR")
elseif(with_command)
  set(schema "${PROJECT_BINARY_DIR}/share/sgang/job.schema.json")
  add_custom_command(OUTPUT "${schema}" COMMAND sgang keys --schema > "${schema}" DEPENDS sgang VERBATIM)
  add_custom_target(schema ALL DEPENDS "${schema}")
  add_dependencies(programs schema)
  install(FILES "${schema}" DESTINATION share/sgang COMPONENT main)
endif()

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

# So that an admin can build the plugin alone, for the site's Slurm.
install(DIRECTORY spank-plugin DESTINATION share/sgang COMPONENT main USE_SOURCE_PERMISSIONS
        PATTERN CMakeLists.txt EXCLUDE)
install(FILES launcher/cli/completion.bash RENAME sgang
        DESTINATION share/bash-completion/completions COMPONENT main)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/sgang COMPONENT main)
install(DIRECTORY docs DESTINATION share/doc/sgang COMPONENT main FILES_MATCHING PATTERN "*.md" PATTERN "*.png")
