sgang_part(yaml yaml USES sgang_base PRIVATE PkgConfig::yaml)
sgang_part(job job USES sgang_config)
sgang_part(secrets secrets USES sgang_job)
sgang_part(command command USES sgang_job PRIVATE sgang_yaml)
sgang_part(jobfile jobfile USES sgang_yaml sgang_command sgang_secrets)
sgang_part(import import USES sgang_jobfile PRIVATE PkgConfig::sodium)
foreach(part command jobfile import)
  file(GLOB subfolder_sources CONFIGURE_DEPENDS ${part}/*/*.cpp)
  target_sources(sgang_${part} PRIVATE ${subfolder_sources})
endforeach()
sgang_part(plan plan USES sgang_command sgang_protocol)
sgang_part(process process USES sgang_base)
sgang_part(slurm slurm USES sgang_process sgang_command)
sgang_part(store store USES sgang_slurm sgang_plan PRIVATE PkgConfig::xxhash)
sgang_pure_part(state queue/state LINKS sgang_store
                HEADERS base/enum_names.h base/error.h base/text.h engine/config/config.h launcher/job/job_spec.h
                        launcher/job/resources.h launcher/job/units.h launcher/slurm/job_info.h
                        launcher/store/status.h)
sgang_part(queue queue USES sgang_store sgang_state)
sgang_part(host host USES sgang_plan sgang_secrets sgang_process sgang_fabric
           PRIVATE sgang_checkpoint PkgConfig::xxhash ${CMAKE_DL_LIBS})
sgang_part(report report USES sgang_queue sgang_host)
sgang_part(provenance provenance USES sgang_queue sgang_host sgang_checkpoint)
sgang_pure_part(core supervisor/core USES sgang_state LINKS sgang_plan sgang_process
                HEADERS base/clock.h comm/core/generation.h comm/protocol/member_list.h
                        comm/protocol/messages.h launcher/job/expand.h launcher/plan/place.h
                        launcher/process/exit.h)
sgang_part(supervisor supervisor USES sgang_core sgang_provenance)
sgang_part(rank rank USES sgang_queue sgang_host sgang_checkpoint)
file(GLOB subfolder_sources CONFIGURE_DEPENDS rank/*/*.cpp)
target_sources(sgang_rank PRIVATE ${subfolder_sources})
sgang_part(sandbox sandbox USES sgang_process)
sgang_pure_part(doctor doctor USES sgang_base HEADERS launcher/slurm/settings.h)
sgang_part(cli cli USES sgang_import sgang_doctor sgang_report sgang_supervisor sgang_rank sgang_sandbox PRIVATE CLI11::CLI11)
set_source_files_properties(cli/arguments.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O1)
target_compile_definitions(sgang_cli PRIVATE SGANG_VERSION="${PROJECT_VERSION}")

if(with_dashboard)
  add_subdirectory(web)
endif()
configure_file(supervisor/tensorboard_server.py "${PROJECT_BINARY_DIR}/libexec/sgang/tensorboard_server.py" COPYONLY)
install(FILES supervisor/tensorboard_server.py DESTINATION libexec/sgang COMPONENT main)

add_executable(sgang main.cpp)
target_link_libraries(sgang PRIVATE sgang_cli)
sgang_place(sgang bin main)

if(with_network)
  add_executable(sgang-probe probe.cpp)
  target_link_libraries(sgang-probe PRIVATE sgang_doctor sgang_fabric sgang_ucx sgang_bootstrap)
  sgang_place(sgang-probe libexec/sgang main)
endif()
