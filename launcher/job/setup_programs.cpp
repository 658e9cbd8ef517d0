#include "launcher/job/setup_programs.h"

namespace sgang::spec {

JobSpec job_running(const JobSpec& job, const SetupProgram& program) {
  JobSpec result = job;
  result.node_setup.clear();
  result.train.reset();
  result.stepping.reset();
  result.command = {};
  result.args.clear();
  result.image = {};
  // It is no rank, so it is told where the others are, and has no number in a framework.
  result.per_node = true;
  result.once = false;
  result.launchers.clear();
  const Role& own = program.keys;
  for (Role& role : result.roles) {
    role.command = own.command;
    role.args = own.args;
    role.env = own.env;
    role.secrets = own.secrets;
    role.image = own.image;
    role.volumes = own.volumes;
    role.workdir = own.workdir;
  }
  return result;
}

}  // namespace sgang::spec
