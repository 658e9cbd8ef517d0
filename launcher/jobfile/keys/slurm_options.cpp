#include "launcher/jobfile/keys/slurm_options.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/job/array.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

using Kind = yaml::Node::Kind;
using Names = std::vector<std::string>;

const std::map<std::string, std::string>& reserved_options() {
  static const std::map<std::string, std::string> reasons = [] {
    std::map<std::string, std::string> all;
    const auto reserve = [&](std::string_view names, const std::string& reason) {
      for (const std::string& name : split(names, ' ')) all[name] = reason;
    };
    reserve(
        "gpus gpus-per-node gpus-per-socket gpus-per-task ntasks-per-gpu cpus-per-gpu "
        "tres-per-task",
        "give gpus and cpus in the role");
    reserve("chdir", "use workdir");
    reserve("wrap", "use command");
    reserve("signal no-kill open-mode", "sgang sets it, to recover from failures");
    reserve("clusters", "sgang cannot follow such a job");
    reserve("help usage version verbose quiet parsable test-only wait ignore-pbs uid gid",
            "it concerns the sbatch command, and not the job");
    return all;
  }();
  return reasons;
}

std::string read_time(const Field& field) {
  const std::string word = lower(trim(field.text()));
  if (word == "unlimited" || word == "infinite" || word == "0") return "UNLIMITED";
  // As for sbatch, a bare number is minutes.
  if (to_number<uint64_t>(word)) {
    return format_slurm_time(std::chrono::minutes(field.whole(1, 5'256'000)));
  }
  return format_slurm_time(field.duration());
}

bool may_have_thousands(const std::string& indexes) {
  const std::vector<std::string> parts = split(indexes.substr(0, indexes.find('%')), ',');
  const size_t dash = parts[0].find('-');
  const size_t digits = parts[0].substr(dash + 1).size();  // before the first comma
  // As 0-9,999, which is a list too.
  if (parts.size() == 2 && dash != std::string::npos && digits == 1 &&
      parts[1].substr(0, parts[1].find(':')).size() == 3 && parts[1].find('-') == std::string::npos)
    return true;
  return digits < 3 && std::any_of(
                           parts.begin() + 1, parts.end(),
                           [](const std::string& part) {
                             return part.starts_with('0') &&
                                    part.substr(0, part.find_first_of("-:")).size() == 3;
                           });
}

std::string read_value(const Field& field, const std::string& name) {
  if (name == "time" || name == "time-min") return read_time(field);
  if (name == "mem" || name.starts_with("mem-per-") || name == "tmp") {
    if (const auto bare = parse_whole(field.text())) return fmt::format("{}M", *bare);
    return fmt::format("{}M", static_cast<uint64_t>(field.memory()));
  }
  std::string value = field.joined_line();
  if (name == "array" && array_indexes(value).empty()) {
    field.expected(fmt::format("indexes such as 0-9, 1,3,5 or 0-15:4%2, and at most {} of them",
                               most_array_tasks));
  }
  // Slurm would read 0-1,000 as 0, 1 and 0, and 1-1,500 as 1 and 500.
  if (name == "array" && may_have_thousands(value)) {
    field.expected("indexes with no mark for thousands; if it is a list, write the range last");
  }
  return value;
}

// True if the roles say the same already.
bool repeats_roles(const Field& field, const std::string& name, const JobSpec& job) {
  const Role& role = job.roles.front();
  const yaml::Location& where = field.node().key_location;
  const bool memory = name == "mem" || name.starts_with("mem-per-");
  if (memory &&
      std::ranges::any_of(job.roles, [](const Role& r) { return r.memory.has_value(); })) {
    where.refuse("{} and the role's memory are both given; keep one", field.path());
  }
  if (job.heterogeneous()) {
    if (is_one_of("nodes ntasks ntasks-per-node cpus-per-task", name)) {
      where.refuse("{} cannot be set where the roles differ: each role decides it", field.path());
    }
    if (name == "array") where.refuse("Slurm has no arrays of jobs whose roles differ");
    return false;
  }
  const auto agrees = [&](int wanted, const char* what) {
    if (wanted != 0 && field.count(1, 1'000'000) != wanted) {
      where.refuse("{} disagrees with the roles, which give {} {}", field.path(), wanted, what);
    }
    return wanted != 0;
  };
  if (name == "ntasks") return agrees(job.ranks(), "in all");
  if (name == "cpus-per-task") return agrees(role.task_cpus(), "to each replica");
  if (name == "ntasks-per-node") return agrees(role.tasks_per_node(), "to each node");
  if (name == "nodes" && !agrees(role.nodes, "as nodes")) {
    if (const auto nodes = parse_whole(field.text());
        nodes && std::cmp_greater(*nodes, job.ranks())) {
      where.refuse(
          "{} is more than the job's {}; give its shape as roles: {{worker: {{nodes: N, per_node: "
          "M}}}}",
          field.path(), counted(job.ranks(), "replica"));
    }
    return false;
  }
  return name == "nodes";
}

}  // namespace

SlurmOptions read_role_options(const Field& section) {
  // Not exclude, which Slurm applies to every component.
  const Names allowed{"constraint", "nodelist", "partition", "qos", "reservation"};
  SlurmOptions options;
  for (const Field& field : section.entries()) {
    if (std::ranges::count(allowed, field.node().key) == 0) field.unknown(allowed);
    if (!field.is(Kind::null)) options.push_back({field.node().key, field.joined_line()});
  }
  return options;
}

void read_slurm_options(const Field& section, JobSpec& job) {
  std::set<std::string> seen;
  for (const Field& field : section.entries()) {
    const yaml::Location& where = field.node().key_location;
    std::string name = field.node().key;
    const bool verbatim = name.starts_with("--");
    if (verbatim) name.erase(0, 2);
    if (!verbatim) std::ranges::replace(name, '_', '-');

    if (const auto it = reserved_options().find(name); it != reserved_options().end()) {
      where.refuse("{} cannot be set: {}", field.path(), it->second);
    }
    const bool plain = !name.empty() && name.find_first_not_of(
                                            "abcdefghijklmnopqrstuvwxyz"
                                            "0123456789-_") == std::string::npos;
    if (!is_sbatch_option(name) && !(verbatim && plain)) {
      if (nearest(name, sbatch_option_names()) || !plain) field.unknown(sbatch_option_names());
      where.refuse("sbatch has no option {}; write one that your site adds as \"--{}\"",
                   quote(name), name);
    }
    if (!seen.insert(name).second) where.refuse("duplicate key {}", quote(name));
    if (field.is(Kind::null)) {
      if (takes_value(name)) continue;
      where.refuse("{} needs a value, such as true", field.path());
    }
    if (repeats_roles(field, name, job)) continue;

    const bool as_flag = takes_no_value(name) || (!takes_value(name) && field.looks_boolean());
    if (!as_flag) {
      const std::string value = read_value(field, name);
      if (name == "gres" && value.find("gpu") != std::string::npos) {
        where.refuse("{} cannot ask for GPUs: give gpus in the role", field.path());
      }
      job.slurm.push_back({name, value});
    } else if (field.boolean()) {
      job.slurm.push_back({name, std::nullopt});
    } else if (name == "requeue" && !seen.contains("no-requeue")) {
      job.slurm.push_back({"no-requeue", std::nullopt});
    }
  }
}

}  // namespace sgang::spec
