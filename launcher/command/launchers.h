#pragma once

// Other tools' launchers: torchrun, accelerate launch, deepspeed, horovodrun and mpirun. Slurm has
// started a task for each rank already, so each would start too many processes, or need ssh.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/command/shell_script.h"
#include "launcher/job/job_spec.h"

namespace sgang::spec {

struct Launcher {
  enum class Starts : uint8_t { script, module, program };

  std::string name;
  Framework framework = Framework::none;
  size_t words = 1;  // that its name takes in the command

  // What it asks for. 0 where it does not say, or says it with a variable.
  int ranks = 0;
  int nodes = 0;
  int per_node = 0;
  bool per_gpu = false;  // as many on a node as it finds GPUs
  bool counts_by_variable = false;
  std::string host_file;
  std::string elastic_option;  // the first by which it would go on without a rank
  // A range of nodes, in place of `nodes`.
  int least_nodes = 0;
  int most_nodes = 0;
  int restarts = 0;

  // What it would run for each rank.
  Starts starts = Starts::script;
  std::vector<std::string> target;
  std::string local_rank_option;  // which it would pass to the target
  std::map<std::string, std::string> environment;

  // The first option that only the launcher itself can honour. Nothing after it has been read.
  std::string unsupported;

  // Whether it can be started once on each node, and then find its peers without ssh.
  bool runs_per_node() const { return framework == Framework::pytorch; }
  // Why it cannot be replaced by its target, or empty.
  std::string obstacle() const;
};

std::optional<Launcher> find_launcher(const std::vector<std::string>& command);

// A launcher in a line for bash, and the offset at which its command starts.
struct ScriptLauncher {
  size_t offset = 0;
  Launcher launcher;
};
std::vector<ScriptLauncher> find_launchers(std::string_view script);

}  // namespace sgang::spec
