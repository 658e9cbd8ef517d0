#pragma once

// A rank with volumes or an image starts as `sgang enter`, which is the agent's child, so that the
// agent goes on answering. That becomes the program, in a mount namespace or a container.

#include "launcher/host/image.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"

namespace sgang::rank {

inline constexpr const char* container_variable = "SGANG_CONTAINER";

// What `sgang enter` is told. It holds no secret's value.
struct ContainerConfig {
  host::Runtime runtime;
  std::string image;
  std::vector<std::string> runtime_args;
  std::string layer;  // takes what the rank writes into the image; empty if it may not
  std::vector<host::Mount> mounts;
  host::Mount code;                 // its target may be relative
  std::vector<std::string> shared;  // what a container sees of the host, at the same paths
  std::string directory;
  bool own_workdir = false;  // the image's wins over `directory`
  bool entry_point = false;  // the arguments are for it
  bool engine = false;
  bool gpus = false;
  std::vector<std::string> sgang;  // the words that start it, where the program runs
  std::string scratch;
  std::string python_package;  // the host's directory for PYTHONPATH; empty for the engine
  // The variables that win over the image's, and the host's own values of PATH and its like.
  std::vector<std::string> forced;
  std::map<std::string, std::string> host_values;
};

std::string encode_container(const ContainerConfig& config);
ContainerConfig decode_container(std::string_view text);

// Changes a rank's command to go through `sgang enter`, if it has to, and says whether it did.
// `inherited` is its environment before the job changed it. Throws Error.
bool wrap_in_container(const spec::JobSpec& job, const plan::Replica& replica,
                       const process::Environment& inherited, process::Command& command);

// `sgang enter`, and `sgang entered`, which Apptainer runs.
[[noreturn]] void enter(process::Command command);
[[noreturn]] void entered(process::Command command);

}  // namespace sgang::rank
