#include "launcher/host/tool.h"

#include <fcntl.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/job/expand.h"

namespace sgang::host {
namespace {

constexpr size_t lines_shown = 3;

std::string with_slash(const fs::path& path) { return (path / "").lexically_normal(); }

std::string blanked(std::string text, const std::vector<std::string>& hidden) {
  // A secret may have been pasted with a line end, and output may come a line at a time.
  for (const std::string& line : split(join(hidden, "\n"), '\n')) {
    const std::string_view secret = trim(line);
    for (size_t at = 0; !secret.empty() && (at = text.find(secret, at)) != std::string::npos;) {
      text.replace(at, secret.size(), "***");
      at += 3;
    }
  }
  return text;
}

}  // namespace

std::string require_tool(const std::string& name, const process::Environment& environment,
                         const std::string& purpose) {
  if (const auto found = process::find_program(name, environment)) {
    return fs::absolute(*found);
  }
  throw InputError("{} needs {}, which is not on PATH on {}", purpose, name, host_name());
}

std::string run_tool(const process::Command& command, const std::string& what,
                     const std::vector<std::string>& hidden) {
  process::Captured result = process::capture(command);
  if (result.exit.ok()) return std::move(result.out);
  std::vector<std::string> lines = split(trim(blanked(result.err, hidden)), '\n');
  if (lines.size() > lines_shown) lines.erase(lines.begin(), lines.end() - lines_shown);
  const std::string name = fs::path(command.arguments[0]).filename();
  throw ToolError(
      fmt::format("cannot {}: {} {}\n  {}", what, name, result.exit.text(), join(lines, "\n  ")),
      result.exit, join(lines, "\n"));
}

void run_tool_aloud(process::Command command, const std::string& what,
                    const std::vector<std::string>& hidden) {
  const std::string name = fs::path(command.arguments[0]).filename();
  const Fd nothing = open_file("/dev/null", O_RDONLY);
  process::Pipe output;
  command.descriptors.insert(
      {{0, nothing.get()}, {1, output.write.get()}, {2, output.write.get()}});
  const pid_t child = process::spawn(command);
  output.write.reset();
  std::vector<std::string> last_lines;
  for (bool more = true; more;) {
    std::string line;
    for (char c = 0; c != '\n' && more;) {
      more = read_fully(output.read.get(), &c, 1, name) == 1;
      if (more && c != '\n') line += c;
    }
    if (line.empty()) continue;
    if (last_lines.size() == lines_shown) last_lines.erase(last_lines.begin());
    log_line(fmt::format("{}: {}", name, last_lines.emplace_back(blanked(line, hidden))));
  }
  if (const process::Exit exit = process::wait_for(child); !exit.ok()) {
    throw ToolError(fmt::format("cannot {}: {} {}", what, name, exit.text()), exit,
                    join(last_lines, "\n"));
  }
}

std::string digest(std::string_view key) {
  return fmt::format("{:012x}", XXH3_64bits(key.data(), key.size()) >> 16);
}

bool lies_in(const fs::path& path, const fs::path& directory) {
  return with_slash(path).starts_with(with_slash(directory));
}

std::optional<fs::path> deepest_holder(fs::path path, const std::set<fs::path>& directories) {
  while (!directories.contains(path)) {
    if (!path.has_relative_path()) return std::nullopt;
    path = path.parent_path();
  }
  return path;
}

fs::path normal_form(const fs::path& path) { return fs::path(with_slash(path)).parent_path(); }

fs::path rebased(const fs::path& path, const fs::path& directory, const fs::path& other) {
  std::string rest = with_slash(path).substr(with_slash(directory).size());
  if (rest.empty()) return other;
  rest.pop_back();
  return other / rest;
}

}  // namespace sgang::host
