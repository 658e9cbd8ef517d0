#pragma once

// Runs git, rsync, rclone and the container runtimes.

#include <set>

#include "base/error.h"
#include "launcher/process/process.h"

namespace sgang::host {

struct ToolError : Error {
  ToolError(const std::string& message, process::Exit ending, std::string output)
      : Error("{}", message), exit(ending), last_output(std::move(output)) {}

  process::Exit exit;
  std::string last_output;
};

// The program's path. Throws InputError, saying that `purpose` needs it.
std::string require_tool(const std::string& name, const process::Environment& environment,
                         const std::string& purpose);

// Gives its standard output. If it fails, throws ToolError, "cannot WHAT: its last lines", with
// each of `hidden` blanked out.
std::string run_tool(const process::Command& command, const std::string& what,
                     const std::vector<std::string>& hidden = {});

// The same for one that takes long: what it prints goes to the log as it comes.
void run_tool_aloud(process::Command command, const std::string& what,
                    const std::vector<std::string>& hidden);

// A short name for a file that stands for `key`.
std::string digest(std::string_view key);

bool lies_in(const fs::path& path, const fs::path& directory);
// The deepest of `directories` that `path` is or lies in, or nothing. All must be in normal form.
std::optional<fs::path> deepest_holder(fs::path path, const std::set<fs::path>& directories);
// Without ".", ".." and a last slash.
fs::path normal_form(const fs::path& path);
// The part of `path` below `directory`, put below `other`.
fs::path rebased(const fs::path& path, const fs::path& directory, const fs::path& other);

}  // namespace sgang::host
