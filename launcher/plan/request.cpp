#include "launcher/plan/request.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/file.h"
#include "base/text.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/command/srun_arguments.h"

namespace sgang::plan {
namespace {

using Given = std::map<std::string, std::string>;

// Reads options up to the first word that is not one, and returns that word's position.
size_t read_options(const std::vector<std::string>& words, size_t at, Given& given) {
  static const std::map<char, std::string> letters{
      {'a', "array"},         {'A', "account"},    {'b', "begin"},        {'B', "extra-node-info"},
      {'c', "cpus-per-task"}, {'C', "constraint"}, {'d', "dependency"},   {'D', "chdir"},
      {'e', "error"},         {'F', "nodefile"},   {'G', "gpus"},         {'i', "input"},
      {'J', "job-name"},      {'L', "licenses"},   {'m', "distribution"}, {'M', "clusters"},
      {'n', "ntasks"},        {'N', "nodes"},      {'o', "output"},       {'p', "partition"},
      {'q', "qos"},           {'S', "core-spec"},  {'t', "time"},         {'w', "nodelist"},
      {'x', "exclude"}};
  for (; at < words.size() && words[at].size() > 1 && words[at][0] == '-' && words[at] != "--";
       ++at) {
    const std::string& word = words[at];
    const auto next = [&] { return at + 1 < words.size() ? words[++at] : ""; };
    if (word[1] != '-') {
      if (!letters.contains(word[1])) continue;
      given[letters.at(word[1])] = word.size() > 2 ? word.substr(2) : next();
    } else if (const size_t equals = word.find('='); equals != std::string::npos) {
      given[word.substr(2, equals - 2)] = word.substr(equals + 1);
    } else {
      const std::string name = word.substr(2);
      given[name] =
          spec::takes_value(name) || name.starts_with("sgang-") || name == "wrap" ? next() : "";
    }
  }
  return at;
}

Given read_directives(const std::string& script) {
  std::vector<std::string> words;
  for (const std::string& line : split(script, '\n')) {
    if (!trim(line).empty() && !trim(line).starts_with('#')) break;
    if (!line.starts_with("#SBATCH")) continue;
    std::istringstream stream(line.substr(7));
    for (std::string word; stream >> word && word[0] != '#';) words.push_back(word);
  }
  Given given;
  // A quoted value with spaces falls into several words, which are passed over.
  for (size_t at = 0; at < words.size(); ++at) at = read_options(words, at, given);
  if (std::ranges::count(words, "hetjob") > 0) given[":"];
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
      if (script) request.options.merge(read_directives(*script));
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
