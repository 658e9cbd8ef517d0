#pragma once

// The command line of `sgang run`, which is srun's with a few options more.

#include "launcher/cli/commands.h"
#include "launcher/job/job_spec.h"

namespace sgang::cli {

struct RunArguments {
  // A heterogeneous step has several, between colons.
  struct Component {
    spec::SlurmOptions options;  // srun's
    std::vector<std::string> command;
  };
  std::vector<Component> components;
  JobArguments job;                          // with one file, or none
  std::optional<spec::Framework> framework;  // `none` overrides the environment's
  std::string plugin_job;                    // the argument of --sgang-job
  bool help = false;
};

RunArguments read_run_arguments(const std::vector<std::string>& words);

}  // namespace sgang::cli
