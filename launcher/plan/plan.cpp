#include "launcher/plan/plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/memory.h"
#include "base/text.h"

namespace sgang::plan {
namespace {

using spec::JobSpec;
using spec::Role;

bool is_plain(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("%+,-./:=@_").find(static_cast<char>(c)) != std::string::npos;
  });
}

std::string for_bash(std::string_view text) {
  return is_plain(text) ? std::string(text) : "'" + join(split(text, '\''), "'\\''") + "'";
}

// sbatch reads its directives itself, and a backslash escapes there even inside quotes.
std::string for_directive(std::string_view text) {
  if (is_plain(text)) return std::string(text);
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

void add(Options& options, const char* name, auto value) {
  options.push_back({name, fmt::format("{}", value)});
}

void drop(Options& options, std::string_view names) {
  const std::vector<std::string> list = split(names, ' ');
  std::erase_if(options, [&](const auto& option) { return std::ranges::count(list, option.name); });
}

// The user's options win over ours of the same name, but generic resources add up.
void add_users(Options& options, const Options& users) {
  for (const spec::SlurmOption& option : users) {
    const auto ours = std::ranges::find(options, option.name, &spec::SlurmOption::name);
    if (ours == options.end()) {
      options.push_back(option);
    } else if (option.name == "gres") {
      ours->value = ours->value.value_or("") + "," + option.value.value_or("");
    } else {
      *ours = option;
    }
  }
}

// With `per_node` replicas on each node, or 0 if that is not known.
void add_resources(Options& options, const Role& role, int per_node) {
  add(options, "cpus-per-task", role.cpus);
  if (role.memory) {
    const auto each = static_cast<uint64_t>(*role.memory);
    if (each == 0) {
      add(options, "mem", 0);
    } else if (per_node != 0) {
      add(options, "mem", fmt::format("{}M", each * per_node));
    } else {
      add(options, "mem-per-cpu", fmt::format("{}M", divide_up(each, role.cpus)));
    }
  }
  if (role.gpus.count == 0) return;
  const std::string type = role.gpus.type.empty() ? "" : role.gpus.type + ":";
  // By node where possible: GPUs that are given by task are hidden from each other, and NCCL then
  // has no peer-to-peer.
  if (per_node != 0) {
    add(options, "gres", fmt::format("gpu:{}{}", type, role.gpus.count * per_node));
  } else {
    add(options, "gpus-per-task", fmt::format("{}{}", type, role.gpus.count));
  }
}

void require(const JobSpec& job, const Shape& shape, bool exactly) {
  const Role& role = job.roles.front();
  const auto check = [&](std::optional<int> given, int least, int most, const char* noun) {
    if (!given || least == 0 || (*given >= least && (!exactly || *given <= most))) return;
    const std::string placement =
        role.per_node == 0
            ? fmt::format("--ntasks={}", job.ranks())
            : fmt::format("--nodes={} --ntasks-per-node={}", role.nodes, role.per_node);
    throw InputError(
        "the {} does not fit the job {}: it has {} where the job needs {}; ask for {} "
        "--cpus-per-task={}",
        exactly ? "step" : "allocation", job.name, counted(*given, noun),
        *given < least ? least : most, placement, role.cpus);
  };
  check(shape.tasks, job.least_ranks(), job.ranks(), "task");
  check(shape.nodes, role.per_node == 0 ? 0 : role.min_replicas / role.per_node, role.nodes,
        "node");
  check(shape.per_node, role.per_node, role.per_node, "per-node task");
  check(shape.cpus, role.cpus, INT32_MAX, "per-task CPU");
}

}  // namespace

std::vector<std::string> as_arguments(const Options& options) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : options) {
    arguments.push_back(value ? fmt::format("--{}={}", name, *value) : "--" + name);
  }
  return arguments;
}

// % starts a pattern, unless the name has a backslash anywhere.
std::string literal_output(const std::string& path) {
  const bool patterns = path.find('\\') == std::string::npos;
  return patterns ? join(split(path, '%'), "%%") : join(split(path, '\\'), "\\\\");
}

void exclude(Options& options, std::vector<std::string> nodes) {
  const auto given = std::ranges::find(options, "exclude", &spec::SlurmOption::name);
  if (given != options.end()) nodes.push_back(given->value.value_or(""));
  if (!nodes.empty()) add_users(options, {{"exclude", join(nodes, ",")}});
}

Options sbatch_options(const JobSpec& job) {
  const Role& role = job.roles.front();
  Options options;
  add(options, "job-name", job.name);
  if (role.per_node == 0) {
    add(options, "ntasks", job.least_ranks());
  } else if (const int least = role.min_replicas / role.per_node; least < role.nodes) {
    add(options, "nodes", fmt::format("{}-{}", least, role.nodes));
    // From --ntasks-per-node sbatch works out a number of tasks, and then takes the fewest nodes.
    add(options, "mincpus", role.per_node * role.cpus);
  } else {
    add(options, "nodes", role.nodes);
    add(options, "ntasks", job.ranks());
    add(options, "ntasks-per-node", role.per_node);
  }
  add_resources(options, role, role.per_node);
  options.push_back({"no-kill"});
  if (job.slurm_option("no-requeue") == nullptr) options.push_back({"requeue"});
  add(options, "open-mode", "append");
  add_users(options, job.slurm);
  return options;
}

Options salloc_options(const JobSpec& job) {
  Options options = sbatch_options(job);
  drop(options,
       "batch error export export-file get-user-env input kill-on-invalid-dep no-requeue open-mode "
       "output propagate requeue");
  return options;
}

Options joiner_options(const JobSpec& job, int count, const std::string& partition,
                       const std::vector<std::string>& avoided) {
  Options options;
  add(options, "job-name", job.name + "-join");
  add(options, "array", fmt::format("1-{}", count));
  add(options, "ntasks", 1);
  add_resources(options, job.roles.front(), 1);
  options.push_back({"no-requeue"});
  Options users = job.slurm;
  drop(users,
       "begin dependency error hold input job-name mail-type nodefile nodelist nodes "
       "ntasks-per-node output requeue");
  if (!partition.empty()) add_users(users, {{"partition", partition}});
  add_users(options, users);
  exclude(options, avoided);
  return options;
}

std::string batch_script(const spec::Submission& submission, const std::string& sgang) {
  std::string script = "#!/bin/bash\n";
  for (const auto& [name, value] : sbatch_options(submission.job)) {
    script += fmt::format("#SBATCH --{}{}\n", name, value ? "=" + for_directive(*value) : "");
  }
  // The job is one line of JSON in a quoted here-document, so bash interprets none of it.
  return script + fmt::format("\nexec {} batch \"$@\" <<'SGANG_JOB'\n{}\nSGANG_JOB\n",
                              for_bash(sgang), spec::encode_submission(submission));
}

std::string joiner_script(const std::string& sgang) {
  return fmt::format("#!/bin/bash\nexec {} agent --join \"$1\"\n", for_bash(sgang));
}

Options srun_options(const JobSpec& job, const Step& step) {
  const Role& role = job.roles.front();
  Options options;
  add(options, "ntasks", step.tasks);
  if (!step.node.empty()) {
    add(options, "nodes", 1);
    add(options, "nodelist", step.node);
    add(options, "ntasks-per-node", step.tasks);
    // The first step still holds the place of the task that this one replaces.
    options.push_back({"overlap"});
  } else if (role.per_node != 0) {
    add(options, "nodes", step.tasks / role.per_node);
    add(options, "ntasks-per-node", role.per_node);
  }
  // srun does not inherit this from the allocation in 22.05 and 23.02.
  add(options, "cpus-per-task", role.cpus);
  if (!step.mpi.empty()) add(options, "mpi", step.mpi);
  // Together these let the step outlive its tasks and nodes: the supervisor decides what ends it.
  options.push_back({"no-kill"});
  add(options, "kill-on-bad-exit", 0);
  add(options, "wait", 0);
  add(options, "export", "ALL");
  add(options, "job-name", job.name);
  return options;
}

int ranks_in(const JobSpec& job, int nodes, int tasks) {
  const int per_node = job.roles.front().per_node;
  return std::clamp(per_node != 0 && nodes != 0 ? nodes * per_node : tasks, job.least_ranks(),
                    job.ranks());
}

void require_room(const JobSpec& job, const Shape& shape) { require(job, shape, false); }
void require_fit(const JobSpec& job, const Shape& shape) { require(job, shape, true); }

}  // namespace sgang::plan
