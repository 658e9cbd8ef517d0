#include "launcher/host/tool.h"

#include <xxhash.h>

#include "base/error.h"
#include "base/text.h"
#include "launcher/spec/expand.h"

namespace sgang::host {
namespace {

constexpr size_t lines_shown = 3;

std::string with_slash(const fs::path& path) { return (path / "").lexically_normal(); }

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
  std::string& text = result.err;
  for (const std::string& secret : hidden) {
    for (size_t at = 0; !secret.empty() && (at = text.find(secret, at)) != std::string::npos;) {
      text.replace(at, secret.size(), "***");
      at += 3;
    }
  }
  std::vector<std::string> lines = split(trim(text), '\n');
  if (lines.size() > lines_shown) lines.erase(lines.begin(), lines.end() - lines_shown);
  throw Error("cannot {}: {} {}\n  {}", what, fs::path(command.arguments[0]).filename().native(),
              result.exit.text(), join(lines, "\n  "));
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
