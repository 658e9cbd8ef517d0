#pragma once

#include "launcher/process/process.h"

namespace sgang::sandbox {

inline constexpr int most_nodes = 200;

struct Options {
  int nodes = 4;
  int cpus = 8;                   // that Slurm is told each node has
  std::vector<std::string> gpus;  // stand-ins on each node: COUNT or TYPE:COUNT
  std::vector<std::string> conf;  // lines to add to slurm.conf
  std::vector<fs::path> shared;   // seen by every node, even if they lie under /tmp
  process::Command command;       // a shell, if it has no arguments
};

// Runs a private Slurm cluster for as long as the command runs, and returns the command's status.
int run(Options options);

// From inside a sandbox: "kill", "start", "cut", "mend" or "slow" one of its nodes.
void control(const std::string& action, const std::string& node);

}  // namespace sgang::sandbox
