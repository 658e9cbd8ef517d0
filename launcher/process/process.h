#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "launcher/process/exit.h"

namespace sgang::process {

using Environment = std::map<std::string, std::string>;
Environment current_environment();

// A program to execute directly: no shell sees the arguments.
struct Command {
  std::vector<std::string> arguments;
  Environment environment = current_environment();
  std::string directory;
  std::map<int, int> descriptors;  // the child's number, and the parent's descriptor for it
  bool own_group = false;          // out of reach of the terminal's and the caller's group signals
  int ignored_signal = 0;          // unless it installs a handler
  int death_signal = 0;            // what it gets when the thread that started it ends
};

// Searches a PATH. A name with a slash is returned as it is.
std::optional<fs::path> find_program(const std::string& name, const std::string& path);
// Searches the environment's PATH, or the system's directories if it has none, as under Slurm's
// --export=NONE.
std::optional<fs::path> find_program(const std::string& name,
                                     const Environment& environment = current_environment());

// These throw Error if the program cannot be executed.
pid_t spawn(const Command& command);
[[noreturn]] void replace_with(const Command& command);

Exit wait_for(pid_t child);
std::optional<Exit> try_wait(pid_t child);

struct Captured {
  Exit exit;
  std::string out;
  std::string err;
};
// Runs a command to its end, with no input unless `descriptors` gives it one.
Captured capture(Command command);

struct Pipe {
  Pipe();
  Fd read;
  Fd write;
};
// A descriptor from which `content` can be read.
Fd memory_file(std::string_view content);

// The files of the installation that this program belongs to.
fs::path sgang_program();
fs::path engine_program();
fs::path spank_plugin();
fs::path prefix();
// Returns `program`, or throws if the build has left out this `part`, such as "the engine".
fs::path require_installed(const fs::path& program, std::string_view part);

}  // namespace sgang::process
