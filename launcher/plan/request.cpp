#include "launcher/plan/request.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "launcher/command/sbatch_directives.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/command/srun_arguments.h"

namespace sgang::plan {
namespace {

using Given = std::map<std::string, std::string>;

// Reads options up to the first word that is not one, and returns that word's position.
size_t read_options(const std::vector<std::string>& words, size_t at, Given& given) {
  while (at < words.size() && words[at].size() > 1 && words[at][0] == '-' && words[at] != "--") {
    try {
      for (const auto& [name, value] : spec::read_sbatch_option(words, at)) {
        given[name] = value.value_or("");
      }
    } catch (const InputError&) {
      continue;  // Slurm has taken it, so it is salloc's own, or another release's.
    }
  }
  return at;
}

Given given_in(const std::string& script) {
  const spec::Directives directives = spec::read_directives(script);
  Given given;
  for (const spec::Directive& one : directives.components.front()) {
    given[one.option.name] = one.option.value.value_or("");
  }
  if (directives.components.size() > 1) given[":"];
  return given;
}

}  // namespace

Request read_request(const std::vector<std::string>& command, const ScriptReader& read_script) {
  Request request{command.empty() ? "" : fs::path(command[0]).filename().native()};
  if (request.program == "srun") {
    size_t at = 1;
    for (const auto& [name, value] :
         spec::read_srun_arguments(command, at, {"sgang-job", "sgang-framework"})) {
      request.options[name] = value.value_or("");
    }
  } else {
    const size_t end = read_options(command, 1, request.options);
    request.takes_defaults = end == command.size();
    if (request.program == "sbatch" && !request.options.contains("wrap")) {
      const auto script = end < command.size() ? read_script(command[end]) : std::nullopt;
      if (script) request.options.merge(given_in(*script));
      request.complete = request.takes_defaults = script.has_value();
    }
  }
  if (std::ranges::count(command, ":") > 0) {
    request.options[":"];
    request.complete = false;
  }
  return request;
}

Shape requested_shape(const Request& request) {
  const Given& given = request.options;
  if (given.contains(":")) return {};

  const auto number = [&](const char* name) {
    return given.contains(name) ? to_number<int>(given.at(name)) : std::nullopt;
  };
  Shape shape{number("ntasks"), number("nodes"), number("ntasks-per-node"),
              number("cpus-per-task")};
  if (!shape.tasks && shape.nodes && shape.per_node) shape.tasks = *shape.nodes * *shape.per_node;
  // Slurm's default is one task a node, unless some other option brings more room.
  const bool only_defaults = std::ranges::none_of(given, [&](const auto& option) {
    const std::string& name = option.first;
    const auto parts = {"task",      "cpu",        "gpu",      "core",
                        "exclusive", "overcommit", "nodelist", "nodefile"};
    return (name == "nodes" && !shape.nodes) || std::ranges::any_of(parts, [&](const char* part) {
             return name.find(part) != std::string::npos;
           });
  });
  if (request.takes_defaults && only_defaults) shape.tasks = shape.nodes.value_or(1);
  return shape;
}

}  // namespace sgang::plan
