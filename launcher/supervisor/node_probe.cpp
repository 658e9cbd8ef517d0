#include "launcher/supervisor/node_probe.h"

#include <csignal>

#include "base/error.h"
#include "base/text.h"

namespace sgang::supervisor {

NodeProbe::NodeProbe(size_t components, process::Environment environment) {
  process::Command srun{
      .arguments = {"srun", "--overlap", "--mpi=none", "--input=none", "--output=none"},
      .environment = std::move(environment),
      .descriptors = {{STDERR_FILENO, complaints_.get()}},
      .own_group = true};
  if (components > 1) srun.arguments.push_back(fmt::format("--het-group=0-{}", components - 1));
  srun.arguments.emplace_back("true");
  srun_ = process::spawn(srun);
}

NodeProbe::~NodeProbe() {
  if (srun_ != 0) ::kill(srun_, SIGTERM);
}

std::optional<std::vector<std::string>> NodeProbe::dead_nodes() {
  if (srun_ != 0 && process::try_wait(srun_)) srun_ = 0;
  const std::string said = read_file(fmt::format("/proc/self/fd/{}", complaints_.get()));
  // After this line srun only waits for the step to end.
  const bool done = srun_ == 0 || said.find("Application launch failed") != std::string::npos;
  if (!done && Clock::now() < deadline_) return std::nullopt;
  std::vector<std::string> nodes;
  constexpr std::string_view mark = " failed on node ";
  for (const std::string& line : split(said, '\n')) {
    const size_t at = line.find(mark);
    if (at != std::string::npos) nodes.push_back(split(line.substr(at + mark.size()), ':').front());
  }
  return nodes;
}

}  // namespace sgang::supervisor
