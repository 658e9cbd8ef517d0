#pragma once

// Other tools' launchers: torchrun, accelerate launch, deepspeed, horovodrun and mpirun. This reads
// what one command of theirs means. Each has a file in dialects/.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/command/shell_script.h"
#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"

namespace sgang::spec {

// The text of a file, or nothing if it cannot be read.
using FileReader = std::function<std::optional<std::string>(const std::string& path)>;
// For regular files of up to 256 KiB. Relative paths start at `directory`.
FileReader files_in(const std::string& directory);

// What a launcher reads beside its arguments.
struct LauncherSetting {
  Environment environment;
  FileReader read;  // may be empty
  // Whether a shell has expanded the words. If not, a value with "$" in it is not known.
  bool expanded = false;
};

struct LauncherOption {
  std::string name;   // its usual spelling, without dashes and with "-" for "_"
  std::string typed;  // empty if it came from a variable or a file
  std::vector<std::string> values;
  // Its words in the command.
  size_t at = 0;
  size_t end = 0;

  std::string value() const { return values.empty() ? "" : values.front(); }
};

struct LauncherHost {
  std::string name;
  int ranks = 0;
  std::vector<int> gpus;  // those that were chosen by number
};

struct Launcher {
  enum class Kind : uint8_t { torchrun, accelerate, deepspeed, horovodrun, mpirun };
  // `itself` is for a launcher that alone can work out its workers' arguments and variables.
  enum class Starts : uint8_t { script, module, program, itself };
  // What it counts on a node where it is given no number.
  enum class Counts : uint8_t { nothing, gpus, gpus_if_any, gpus_or_cpus, cpus };

  Kind kind = Kind::torchrun;
  std::string name;
  Framework framework = Framework::none;
  size_t words = 1;  // that its name takes in the command
  std::vector<LauncherOption> options;

  // What it asks for. 0 where it does not say, or where that is not known.
  int ranks = 0;
  int nodes = 0;
  int per_node = 0;
  // A range of nodes, in place of `nodes`.
  int least_nodes = 0;
  int most_nodes = 0;
  Counts counts = Counts::nothing;
  bool counts_by_variable = false;
  bool uses_gpus = false;           // one for each rank
  std::vector<LauncherHost> hosts;  // those that get ranks, in order
  std::string unread_file;          // one that would give counts
  int restarts = 0;

  // How the launchers of several nodes are told to find each other.
  bool standalone = false;
  bool static_rendezvous = true;
  std::optional<int> node_rank;
  std::string master;

  // What it would run for each rank.
  Starts starts = Starts::script;
  std::vector<std::string> target;
  std::string local_rank_option;  // which it would pass to the target
  std::map<std::string, std::string> environment;
  // deepspeed's .deepspeed_env, which counts only on several nodes: its values as a shell would be
  // given them, and what is wrong with it.
  std::vector<std::pair<std::string, std::string>> saved_variables;
  std::string saved_error;

  // The first option that only the launcher itself can honour.
  std::string unsupported;
  // Why the launcher itself would reject the command.
  std::string error;

  // The last of that name.
  const LauncherOption* option(std::string_view option_name) const;
  // As it was typed, for a message.
  std::string spelling(std::string_view option_name) const;
  // For a message: " with -np and -H", or empty.
  std::string count_options() const;
  // Whether it is started on each node. The others start once, and log in to the nodes.
  bool runs_per_node() const;
  // As with --help.
  bool only_prints() const;
  bool has_uneven_hosts() const;
};

std::optional<Launcher> find_launcher(const std::vector<std::string>& command,
                                      const LauncherSetting& setting = {});

// The file names of the launchers that are programs of their own.
inline constexpr std::string_view launcher_programs =
    "torchrun accelerate accelerate-launch deepspeed horovodrun mpirun mpiexec orterun prterun "
    "mpirun.openmpi mpiexec.openmpi mpirun.mpich mpiexec.mpich mpiexec.hydra";

// The command without the launcher's options of these names, and with `added` before the others.
std::vector<std::string> with_options(const std::vector<std::string>& command,
                                      const Launcher& launcher, std::string_view removed,
                                      const std::vector<std::string>& added);

// A launcher that starts a command of a line for bash, and the offset of that command.
struct ScriptLauncher {
  size_t offset = 0;
  Launcher launcher;
};
std::vector<ScriptLauncher> find_launchers(std::string_view script);

}  // namespace sgang::spec
