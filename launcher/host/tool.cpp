#include "launcher/host/tool.h"

#include <fcntl.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/text.h"
#include "launcher/spec/expand.h"

namespace sgang::host {
namespace {

constexpr size_t lines_shown = 3;

std::string with_slash(const fs::path& path) { return (path / "").lexically_normal(); }

std::string blanked(std::string text, const std::vector<std::string>& hidden) {
  for (const std::string& secret : hidden) {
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
  if (const auto found = process::find_program(name, spec::value_of(environment, "PATH"))) {
    return fs::absolute(*found);
  }
  throw InputError("{} needs {}, which is not on PATH on {}", purpose, name, process::host_name());
}

std::string run_tool(const process::Command& command, const std::string& what,
                     const std::vector<std::string>& hidden) {
  process::Captured result = process::capture(command);
  if (result.exit.ok()) return std::move(result.out);
  std::vector<std::string> lines = split(trim(blanked(result.err, hidden)), '\n');
  if (lines.size() > lines_shown) lines.erase(lines.begin(), lines.end() - lines_shown);
  throw Error("cannot {}: {} {}\n  {}", what, fs::path(command.arguments[0]).filename().native(),
              result.exit.text(), join(lines, "\n  "));
}

void run_tool_aloud(process::Command command, const std::string& what,
                    const std::vector<std::string>& hidden) {
  const std::string name = fs::path(command.arguments[0]).filename();
  const Fd nothing = open_file("/dev/null", O_RDONLY);
  process::Pipe output;
  command.descriptors = {{0, nothing.get()}, {1, output.write.get()}, {2, output.write.get()}};
  const pid_t child = process::spawn(command);
  output.write.reset();
  // A secret may have been pasted with a line end, and the output comes a line at a time.
  std::vector<std::string> parts;
  for (const std::string& secret : hidden) {
    for (const std::string& part : split(secret, '\n')) parts.emplace_back(trim(part));
  }
  for (bool more = true; more;) {
    std::string line;
    for (char c = 0; c != '\n' && more;) {
      more = read_fully(output.read.get(), &c, 1, name) == 1;
      if (more && c != '\n') line += c;
    }
    if (!line.empty()) log_line(fmt::format("{}: {}", name, blanked(line, parts)));
  }
  if (const process::Exit exit = process::wait_for(child); !exit.ok()) {
    throw Error("cannot {}: {} {}", what, name, exit.text());
  }
}

std::string digest(std::string_view key) {
  return fmt::format("{:012x}", XXH3_64bits(key.data(), key.size()) >> 16);
}

bool lies_in(const fs::path& path, const fs::path& directory) {
  return with_slash(path).starts_with(with_slash(directory));
}

fs::path rebased(const fs::path& path, const fs::path& directory, const fs::path& other) {
  std::string rest = with_slash(path).substr(with_slash(directory).size());
  if (rest.empty()) return other;
  rest.pop_back();
  return other / rest;
}

}  // namespace sgang::host
