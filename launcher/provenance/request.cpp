#include "launcher/provenance/request.h"

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_script.h"
#include "launcher/host/tool.h"
#include "launcher/job/expand.h"
#include "launcher/job/resources.h"
#include "launcher/provenance/file_kinds.h"
#include "launcher/provenance/variables.h"

namespace sgang::provenance {
namespace {

std::string from_project(std::string text, const std::string& project) {
  if (text == project) return ".";
  const std::string prefix = project + "/";
  for (size_t at = 0; (at = text.find(prefix, at)) != std::string::npos; at += 2) {
    text.replace(at, prefix.size(), "./");
  }
  return text;
}

// The script without its comments, blank lines and indents, and without the variables that do not
// affect the result.
std::string normalized_script(const std::string& script) {
  const spec::ShellTokens all = spec::shell_tokens(script);
  // A here-document is in no token.
  if (!all.complete || script.find("<<") != std::string::npos) return std::string(trim(script));
  std::set<size_t> idle;  // the offsets of words
  const auto note = [&](const spec::ShellWord& word) {
    const std::string name = word.text.substr(0, word.text.find('='));
    const bool is_idle = name != word.text && spec::is_variable_name(name) &&
                         !name.starts_with("SGANG_") && !affects_result(name);
    if (is_idle) idle.insert(word.offset);
    return is_idle;
  };
  spec::for_each_command(spec::parse_script(script).body, [&](const auto& command, const auto&) {
    for (const spec::ShellWord& word : command.prefix) note(word);
    if (command.program() == "export" &&
        std::ranges::count_if(command.words, note) + 1 == std::ssize(command.words)) {
      idle.insert(command.words[0].offset);
    }
  });
  std::string text;
  size_t last_end = 0;
  bool in_command = false;
  for (const auto& [kind, word] : all.tokens) {
    const bool separates = kind == spec::ShellToken::Kind::control;
    if (idle.contains(word.offset) ||
        (separates && !in_command && spec::is_one_of("; && \n", word.text)))
      continue;
    if (!text.empty() && word.offset > last_end && word.text != "\n" && text.back() != '\n')
      text += ' ';
    text.append(script, word.offset, word.end - word.offset);
    last_end = word.end;
    in_command = !separates || word.text == ")";
  }
  return std::string(trim(text));
}

std::string line_of(const spec::Command& command, const std::vector<std::string>& arguments) {
  if (!command.script.empty()) return normalized_script(command.script);
  std::vector<std::string> words = command.arguments;
  words.insert(words.end(), arguments.begin(), arguments.end());
  for (std::string& word : words) {
    if (word.empty() || word.find_first_of(" \"\n") != std::string::npos) word = dump_json(word);
  }
  return join(words, " ");
}

// The number of workers may change. After a launcher's options, these names are the program's own.
std::string without_sizes(const std::string& line) {
  std::string rest;
  size_t copied = 0;
  spec::for_each_command(spec::parse_script(line).body, [&](const auto& command, const auto&) {
    const std::vector<std::string> all = command.texts();
    const size_t first = spec::behind_wrappers(all);
    const auto launcher = spec::find_launcher(spec::without_wrappers(all));
    if (!launcher) return;
    // With an option that only the launcher knows, its target has not been found.
    const size_t end = all.size() - launcher->target.size();
    for (size_t i = first + 1; i < end && !is_code(all[i]); ++i) {
      const std::string name = all[i].substr(0, all[i].find('='));
      if (!spec::is_one_of("--nproc_per_node --nproc-per-node --nnodes --num_processes "
                           "--num_machines --num_gpus --num_nodes -np -n",
                           name))
        continue;
      rest.append(line, copied, command.words[i - 1].end - copied);
      if (name == all[i] && i + 1 < end) ++i;
      copied = command.words[i].end;
    }
  });
  return rest + line.substr(copied);
}

// The NAME=VALUE of each `export`, which stands for a key of `env`.
void add_exports(const std::string& script, Values& settings) {
  for (const std::string& line : split(script, '\n')) {
    for (const std::string& command : split(line, ';')) {
      const std::string_view text = trim(command);
      const size_t equals = text.find('=');
      if (!text.starts_with("export ") || equals == std::string_view::npos) continue;
      const std::string name(trim(text.substr(7, equals - 7)));
      if (!affects_result(name) || locates_tools(name)) continue;
      settings["setup's env." + name] = text.substr(equals + 1);
    }
  }
}

// What the job says, with its variables unexpanded.
Values settings_of(const spec::JobSpec& job) {
  Values settings;
  const auto add = [&](const std::string& prefix, const spec::Variables& env,
                       const std::vector<spec::Volume>& volumes, const std::string& workdir) {
    for (const auto& [name, value] : env) {
      if (value && affects_result(name)) settings[prefix + "env." + name] = *value;
    }
    if (job.train) return;
    if (!workdir.empty()) settings[prefix + "workdir"] = workdir;
    for (const spec::Volume& volume : volumes) {
      using Source = spec::Volume::Source;
      if (volume.source == Source::scratch) continue;
      std::string source = spec::describe_source(volume) + '/' + volume.sub_path;
      if (source.ends_with('/')) source.pop_back();
      for (const spec::VolumeFile& file : volume.files) {
        source += fmt::format(" {}:{}", file.name, host::digest(file.content));
      }
      settings[prefix + "volumes." + volume.mount] = source;
    }
  };
  add("", job.env, job.volumes, job.workdir);
  if (!job.train) add_exports(job.setup, settings);
  for (const spec::Role& role : job.roles) {
    // With one role it makes no difference where a key stands.
    const std::string prefix = job.roles.size() == 1 ? "" : "roles." + role.name + ".";
    add(prefix, role.env, role.volumes, role.workdir);
    const bool own = !role.command.empty() || !role.args.empty();
    if (job.train) continue;
    settings[(own ? prefix : "") + "command"] =
        without_sizes(line_of(job.command_of(role), job.args_of(role)));
  }
  for (const spec::SetupProgram& program : job.setup_programs) {
    const spec::Role& own = program.keys;
    const std::string prefix = "node_setup." + own.name + ".";
    add(prefix, own.env, own.volumes, own.workdir);
    if (!job.train) settings[prefix + "command"] = line_of(own.command, own.args);
  }
  return settings;
}

bool may_be_secret(const std::string& key, const std::string& value) {
  const size_t env = key.find("env.");
  if (env == std::string::npos) return false;
  const bool token = value.size() >= 20 && value.find_first_of("/ ") == std::string::npos;
  return token || store::is_named_like_a_secret(key.substr(env + 4)) ||
         value.find('@') != std::string::npos || value.find("://") != std::string::npos;
}

// In quotes, and of a long text only the part where it begins to differ from the other.
std::string shown(const std::string& value, const std::string& other) {
  constexpr size_t width = 120;
  const auto same = static_cast<size_t>(std::ranges::mismatch(value, other).in1 - value.begin());
  const size_t start = std::max(value.size(), other.size()) > width && same > 40 ? same - 40 : 0;
  return dump_json((start > 0 ? "..." : "") + value.substr(start, width) +
                   (value.size() > start + width ? "..." : ""));
}

}  // namespace

Request request_of(const spec::JobSpec& job, const process::Environment& environment,
                   const std::optional<store::EnvironmentDigests>& submitted,
                   const fs::path& checkpoints, int64_t as_of_ms) {
  Code code = find_code(job, environment, checkpoints, as_of_ms);
  Request request{.program = code.program,
                  .code = std::move(code.files),
                  .configs = std::move(code.configs),
                  .inputs = std::move(code.inputs)};
  std::set<std::string>& read = code.variables;
  std::set<std::string> read_by_env;
  for (const auto& [key, value] : settings_of(job)) {
    (key.starts_with("env.") ? read_by_env : read).merge(variables_read_by(value));
    request.settings[key] = may_be_secret(key, value)
                                ? fmt::format("(hidden {})", host::digest(value).substr(0, 6))
                                : from_project(value, job.directory);
  }
  if (!submitted) return request;
  for (const auto& [name, value] : job.env) read.erase(name);
  for (const auto& [name, secret] : job.secrets) read.erase(name);
  read.merge(read_by_env);
  for (const std::string& name : read) {
    if (affects_result(name) && !locates_tools(name)) {
      request.variables[name] = spec::value_of(submitted->variables, name);
    }
  }
  return request;
}

std::vector<std::string> changed_settings(const Request& before, const Request& now) {
  std::vector<std::string> lines;
  // An allocation learns its commands only as each step starts.
  const bool has_command = !spec::value_of(now.settings, "command").empty();
  for (const auto& [key, old] : before.settings) {
    if (key == "command" && now.settings.contains(key) && !has_command) continue;
    if (const auto found = now.settings.find(key); found == now.settings.end()) {
      lines.push_back(fmt::format("{} was {}, and is now not set", key, shown(old, "")));
    } else if (const std::string& value = found->second; value != old) {
      lines.push_back(
          fmt::format("{} was {}, and is now {}", key, shown(old, value), shown(value, old)));
    }
  }
  for (const auto& [key, value] : now.settings) {
    if (before.settings.contains(key)) continue;
    lines.push_back(fmt::format("{} was not set, and is now {}", key, shown(value, "")));
  }
  for (const auto& [name, old] : before.variables) {
    const auto found = now.variables.find(name);
    if (found == now.variables.end() || found->second == old) continue;
    lines.push_back(fmt::format("the variable {}, which the job reads, {}", name,
                                old.empty()             ? "is set, and was not before"
                                : found->second.empty() ? "is no longer set"
                                                        : "has another value"));
  }
  return lines;
}

std::vector<std::string> changed_code(const Request& before, const Request& now) {
  std::vector<std::string> files;
  for (const auto& [file, old] : before.code) {
    const auto found = now.code.find(file);
    if (found != now.code.end() && found->second != old) files.push_back(file);
  }
  return files;
}

}  // namespace sgang::provenance
