#include "launcher/import/sbatch/options.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "launcher/command/sbatch_directives.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/jobfile/keys/secret_keys.h"
#include "launcher/jobfile/keys/slurm_options.h"
#include "launcher/jobfile/keys/srun_options.h"

namespace sgang::import::sbatch {
namespace {

constexpr size_t most_components = 128;  // Slurm's own limit

// Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, with no limit to any part.
std::string time_for_job_file(const std::string& text) {
  if (text == "-1") return "UNLIMITED";
  const size_t dash = text.find('-');
  const Words parts = split(text.substr(dash + 1), ':');
  const auto days = dash == text.npos ? 0 : to_number<uint32_t>(text.substr(0, dash));
  if (!days || parts.size() > 3) return text;
  int64_t seconds = int64_t{*days} * 86400;
  int64_t unit = dash != text.npos || parts.size() == 3 ? 3600 : 60;
  for (const std::string& part : parts) {
    const auto number = to_number<uint32_t>(part);
    if (!number) return text;
    seconds += *number * std::exchange(unit, unit / 60);
  }
  return seconds == 0 ? "UNLIMITED" : spec::format_slurm_time(spec::Seconds(seconds));
}

// The job file's own reader says whether it can have the option, and if not, why.
void put_option(Node& job, const std::string& section, const std::string& key, const Option& option,
                Script& script) {
  Node alone = map_at(option.where);
  put_entry(alone, key, scalar(option.where, option.value.value_or("true")));
  try {
    spec::JobSpec sample{.roles = {spec::Role{}}};
    if (section == "srun") {
      spec::read_srun_options(spec::Field(alone, section));
    } else if (!is_one_of("nodes ntasks-per-node", key)) {
      spec::read_slurm_options(spec::Field(alone, section), sample);
    }
    // The names differ, and put_entry() would search them all for each.
    Node& all = spec::entry(job, section, option.where);
    all.kind = Node::Kind::map;
    all.children.push_back(std::move(alone.children[0]));
  } catch (const InputError& error) {
    script.leave_out(error);
  }
}

// A variable that is set there to its own value stands for a secret, which has its own key.
std::string without_secrets_to_export(const std::string& list) {
  Words kept = split(list, ',');
  std::erase_if(kept, [](const std::string& entry) {
    const std::string name = entry.substr(0, entry.find('='));
    return join(pieces_of(entry), "") == name + "=${" + name + "}";
  });
  return kept.empty() ? "NONE" : join(kept, ",");
}

bool place_framework(const std::string& name, const Option& option, Node& job) {
  if (!is_one_of("framework sgang-framework", name) || !is_settled(option.text())) return false;
  put(job, "framework", option.where, option.text());
  return true;
}

// As a job file's path, in which what the script works out is a variable that `setup` exports.
// `has_moved` says that a relative one does not start beside the job file.
std::string path_for_job_file(const std::string& name, const std::string& argument, bool has_moved,
                              Handover& handover) {
  const Words pieces = pieces_of(argument);
  const bool anchors =
      has_moved && is_one_of("output error input prolog epilog task-prolog task-epilog", name);
  std::string path;
  if (anchors && !pieces[0].empty() && pieces[0].find_first_of("/~") != 0 &&
      !is_one_of("all none", lower(argument)) && !to_number<int>(argument)) {
    path = "${" + handover.evaluate_once("$PWD", "WORKDIR") + "}/";
  }
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i % 2 == 0) {
      path += spec::escape_variables(pieces[i]);
    } else if (is_one_of("$HOME ${HOME} $USER ${USER} $SLURM_JOB_ID ${SLURM_JOB_ID}", pieces[i])) {
      path += "${" + *names_in(pieces[i]).expanded.begin() + "}";
    } else {
      const std::string variable =
          handover.evaluate_once('"' + pieces[i] + '"', spec::as_variable_name(name));
      if (anchors && path.empty())
        handover.run_once(fmt::format("[[ ${0} = /* ]] || {0}=$PWD/${0}", variable));
      path += "${" + variable + "}";
    }
  }
  return path;
}

}  // namespace

std::vector<Options> read_header(Script& script) {
  const spec::Directives directives = spec::read_directives(script.text());
  if (directives.components.size() > most_components) {
    script.at_line(1).refuse("a heterogeneous job may have {} components", most_components);
  }
  for (const auto& [line, cause] : directives.errors) {
    script.leave_out(script.at_line(line), "sbatch would refuse this: " + cause);
  }
  for (const auto& [line, cause] : directives.ignored) {
    script.warn(script.at_line(line), cause + ", and so does this");
  }
  std::vector<Options> components;
  for (const std::vector<spec::Directive>& given : directives.components) {
    Options& options = components.emplace_back();
    for (auto [option, line] : given) {
      if (option.name == "no-requeue") option = {"requeue", "false"};
      const Option& before = options[option.name];
      if (before.where.line != 0 && before.value != option.value) {
        script.warn(before.where, fmt::format("sbatch takes the --{} of line {} in its place",
                                              option.name, line));
      }
      options[option.name] = {option.value, script.at_line(line)};
    }
  }
  const int first_command = script.statements().empty()
                                ? script.lines()
                                : script.at(script.statements().front().offset).line;
  for (int number = 1; number < first_command; ++number) {
    const std::string_view line = script.line(number);
    const std::string_view mark = line.substr(0, line.find_first_of(" \t"));
    if (is_one_of("#BB #BB_LUA #DW", mark) ||
        (is_one_of("#PBS #BSUB", mark) && !components[0].contains("ignore-pbs"))) {
      script.leave_out(script.at_line(number),
                       fmt::format("Slurm reads {} lines too, and this does not", mark));
    }
  }
  return components;
}

void place_name(Options& options, const std::string& path, Node& job, Script& script) {
  const auto given = take(options, "job-name");
  const Location where = given ? given->where : script.at_line(1);
  const bool piped = path.starts_with("/dev/");
  const std::string wanted = given ? given->text() : piped ? "job" : fs::path(path).stem().native();
  std::string name;
  for (const char c : wanted) {
    if (spec::is_name(name + c)) {
      name += c;
    } else if (!name.empty() && !name.ends_with('-') && spec::is_name(name + '-')) {
      name += '-';
    }
  }
  if (name != wanted && name.ends_with('-')) name.pop_back();
  put(job, "name", where, name.empty() ? "job" : name);
  if (given && name != wanted) options["job-name"] = *given;
  if (!given && !piped && names_in(script.text()).has("SLURM_JOB_NAME")) {
    options["job-name"] = {fs::path(path).filename(), where};
  }
}

void place_role_options(Options& options, Options& jobs, Node& role, Script& script) {
  for (const char* name : {"partition", "constraint", "qos", "reservation", "nodelist"}) {
    if (const auto option = take(options, name)) put_option(role, "slurm", name, *option, script);
  }
  if (&options == &jobs) return;
  for (const auto& [name, option] : options) {
    const auto [ours, is_new] = jobs.try_emplace(name, option);
    if (is_one_of("job-name output error", name) ||
        (!is_new && ours->second.value == option.value)) {
      continue;
    }
    if (is_new) {
      script.warn(option.where, fmt::format("--{} now holds for every role", name));
    } else {
      script.leave_out(option.where, fmt::format("--{} cannot differ between roles", name));
    }
  }
  for (const char* name : {"exclusive", "gres"}) {
    if (!jobs.contains(name) || options.contains(name)) continue;
    script.warn(jobs[name].where, fmt::format("--{} now holds for every role", name));
  }
}

void place_sbatch_options(const Options& options, Node& job, Script& script) {
  for (auto [name, option] : options) {
    // sgang always asks for no-kill, and chdir is for place_workdir().
    if (is_one_of("chdir no-kill", name) || place_framework(name, option, job)) continue;
    const std::string text = option.text();
    if (is_one_of("output error open-mode", name)) {
      script.warn(option.where,
                  "the output goes to `sgang logs`; for a file too, set slurm.output");
    } else if (is_one_of("parsable quiet verbose wait ignore-pbs", name)) {
      script.warn(option.where, fmt::format("--{} concerns sbatch, and not the job", name));
    } else if (option.value && text.empty()) {
      script.warn(option.where, fmt::format("--{} is empty, and is left to its default", name));
    } else if (spec::may_name_path(name) && text.find_first_of("$~") != text.npos) {
      script.leave_out(option.where, "sbatch expands neither variables nor ~ in a directive");
    } else if (name == "sgang-job") {
      script.leave_out(option.where, "this job has a job file already; give that to sgang submit");
    } else if (!spec::is_site_option(name)) {
      if (is_one_of("time time-min", name)) option.value = time_for_job_file(text);
      if (name == "export") option.value = without_secrets_to_export(text);
      if (name == "input" && !text.starts_with('/') && options.contains("chdir")) {
        option.value = options.at("chdir").text() + "/" + text;
      }
      put_option(job, "slurm", name, option, script);
    } else if (const auto near = nearest(name, spec::sbatch_option_names())) {
      script.leave_out(option.where,
                       fmt::format("sbatch has no option --{}; did you mean --{}?", name, *near));
    } else {
      script.warn(option.where, fmt::format("--{} is not sbatch's own; it is kept for your site's "
                                            "plugins",
                                            name));
      put_option(job, "slurm", "--" + name, option, script);
    }
  }
}

void place_srun_options(const Options& options, Node& job, Handover& handover, Script& script) {
  for (auto [name, option] : options) {
    if (name == "export") option.value = without_secrets_to_export(option.text());
    const std::string text = option.text();
    const bool own_job =
        name == "jobid" && is_one_of("$SLURM_JOB* ${SLURM_JOB*", join(pieces_of(text), ""));
    if (own_job || (name == "export" && lower(text) == "all") ||
        place_framework(name, option, job)) {
      continue;
    }
    if (is_one_of("kill-on-bad-exit wait no-kill", name)) {
      script.warn(option.where, fmt::format("srun's --{} is left to sgang, which stops the other "
                                            "ranks when one fails",
                                            name));
      continue;
    }
    if (spec::may_name_path(name)) {
      option.value = path_for_job_file(name, text, job.find("workdir") != nullptr, handover);
    } else if (!is_settled(text) || !is_settled(name)) {
      script.leave_out(option.where,
                       fmt::format("only the running script knows srun's --{}={}",
                                   join(pieces_of(name), ""), join(pieces_of(text), "")));
      continue;
    }
    put_option(job, "srun", spec::is_srun_option(name) ? name : "--" + name, option, script);
  }
}

}  // namespace sgang::import::sbatch
