#include "launcher/plan/plan.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/command/shell_words.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/gpus.h"
#include "launcher/plan/task.h"

namespace sgang::plan {
namespace {

using spec::JobSpec;
using spec::Role;

constexpr std::string_view separator = ":";

// sbatch reads its directives itself, and a backslash escapes there even inside quotes.
std::string for_directive(std::string_view text) {
  if (spec::is_plain_word(text)) return std::string(text);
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
    } else if (option.name == "gres" || option.name == "exclude") {
      ours->value = ours->value.value_or("") + "," + option.value.value_or("");
    } else {
      *ours = option;
    }
  }
}

// Whatever `export` or SBATCH_EXPORT leaves behind, the secrets must travel.
void export_secrets(Options& options, const JobSpec& job) {
  if (!spec::has_secrets_to_carry(job)) return;
  const auto given = std::ranges::find(options, "export", &spec::SlurmOption::name);
  if (given == options.end()) return add(options, "export", "ALL");
  const std::string list = given->value.value_or("");
  if (lower(list).starts_with("all")) return;
  const bool nothing = lower(list) == "none" || lower(list) == "nil";
  given->value = (nothing ? "" : list + ",") + spec::secrets_variable;
}

void add_gpus(Options& options, spec::GpuRequest request, const Role& role, int tasks_per_node) {
  const int each = role.gpus.count * role.bundle;
  if (each == 0) return;
  const std::string type = role.gpus.type.empty() ? "" : role.gpus.type + ":";
  // By node where possible: GPUs that are given by task are hidden from each other, and NCCL then
  // has no peer-to-peer.
  if (tasks_per_node == 0 || request == spec::GpuRequest::gpus_per_task) {
    add(options, "gpus-per-task", fmt::format("{}{}", type, each));
  } else if (request == spec::GpuRequest::gpus_per_node) {
    add(options, "gpus-per-node", fmt::format("{}{}", type, each * tasks_per_node));
  } else {
    add(options, "gres", fmt::format("gpu:{}{}", type, each * tasks_per_node));
  }
}

// sbatch takes only one of --mem and --mem-per-cpu for all of a job's components.
bool counts_memory_by_cpu(const JobSpec& job) {
  return std::ranges::any_of(job.roles, [](const Role& role) {
    return role.per_node == 0 && role.memory > spec::Mebibytes{0};
  });
}

// `tasks_per_node` is 0 if that is not known.
void add_memory(Options& options, const Role& role, int tasks_per_node) {
  if (!role.memory) return;
  const auto each = static_cast<uint64_t>(*role.memory);
  if (tasks_per_node == 0) {
    // With either option, 0 means all of the node's.
    add(options, "mem-per-cpu", each == 0 ? "0" : fmt::format("{}M", divide_up(each, role.cpus)));
  } else {
    add(options, "mem", each == 0 ? "0" : fmt::format("{}M", each * role.bundle * tasks_per_node));
  }
}

Options component_options(const JobSpec& job, const Role& role) {
  const int per_node = role.tasks_per_node();
  spec::GpuRequest gpu_request = job.gpu_request;
  Options options;
  add(options, "job-name", job.name);
  if (per_node == 0) {
    add(options, "ntasks", role.least_tasks());
  } else if (const int least = role.least_tasks() / per_node;
             least < role.nodes && !job.heterogeneous()) {
    add(options, "nodes", fmt::format("{}-{}", least, role.nodes));
    // From --ntasks-per-node sbatch works out a number of tasks, and then takes the fewest nodes.
    add(options, "mincpus", per_node * role.task_cpus());
    // Slurm refuses --gpus-per-task without that number.
    if (gpu_request == spec::GpuRequest::gpus_per_task) gpu_request = spec::GpuRequest::gres;
  } else {
    // Given a range, one component would take the nodes that the next needs, and the job would
    // never start. The other replicas join.
    add(options, "nodes", least);
    add(options, "ntasks", role.least_tasks());
    add(options, "ntasks-per-node", per_node);
  }
  if (!job.whole_nodes) add(options, "cpus-per-task", role.task_cpus());
  add_memory(options, role, counts_memory_by_cpu(job) ? 0 : std::max(per_node, 1));
  add_gpus(options, gpu_request, role, per_node);
  options.push_back({"no-kill"});
  if (job.slurm_option("no-requeue") == nullptr) options.push_back({"requeue"});
  add(options, "open-mode", "append");
  add_users(options, job.slurm);
  add_users(options, role.slurm);
  export_secrets(options, job);
  return options;
}

Options step_options(const JobSpec& job, const Role& role, const Step& step, int tasks) {
  int per_node = role.tasks_per_node();
  Options options;
  add(options, "ntasks", tasks);
  if (!step.node.empty()) {
    add(options, "nodes", 1);
    add(options, "nodelist", step.node);
    add(options, "ntasks-per-node", per_node = tasks);
    // The first step still holds the place of the task that this one replaces.
    options.push_back({"overlap"});
  } else if (per_node != 0) {
    add(options, "nodes", tasks / per_node);
    add(options, "ntasks-per-node", per_node);
  }
  if (job.whole_nodes) {
    options.push_back({"whole"});
  } else {
    // srun does not inherit this from the allocation in 22.05 and 23.02.
    add(options, "cpus-per-task", role.task_cpus());
  }
  // Slurm would give a replacement the node's first GPU, free or not. So it asks for all that the
  // role has there, and takes the one at its slot.
  const bool regroups = step.gpu_slots > 1 && job.gpu_request == spec::GpuRequest::gpus_per_task;
  if (per_node == 0 && role.gpus.count > 0 && picks_gpu_on_node(job)) {
    // Slurm then shows a task all of its node's. --gpu-bind=none would leave them unnamed in 22.05.
    const std::string type = role.gpus.type.empty() ? "" : role.gpus.type + ":";
    add(options, "gpus", fmt::format("{}{}", type, role.gpus.count * tasks));
  } else {
    add_gpus(options, regroups ? spec::GpuRequest::gres : job.gpu_request, role,
             per_node * step.gpu_slots);
  }
  if (step.node.empty() && binds_gpus_itself(job, role)) add(options, "gpu-bind", "none");
  bind_typed_gpus(options);
  // A step that names any generic resource gets only those that it names.
  if (const auto* others = job.slurm_option("gres"); others != nullptr && role.gpus.count > 0)
    add_users(options, {*others});
  if (!step.mpi.empty()) add(options, "mpi", step.mpi);
  // Together these let the step outlive its tasks and nodes: the supervisor decides what ends it.
  options.push_back({"no-kill"});
  add(options, "kill-on-bad-exit", 0);
  add(options, "wait", 0);
  add(options, "export", "ALL");
  add(options, "job-name", job.name);

  Options users = job.srun;
  if (!step.node.empty()) drop(users, "exclude mpi nodefile nodelist relative");
  // A replacement is its step's first task, and would be bound to the first rank's GPU.
  if (step.gpu_slot > 0) drop(users, "accel-bind gpu-bind tres-bind");
  for (auto& [name, value] : users) {
    if (name != "export") continue;
    namespace variables = protocol::variables;
    const std::string kept = lower(value.value_or("")) == "none" ? "" : value.value_or("") + ",";
    value = kept + join({variables::port, variables::secret, variables::launch, variables::record,
                         variables::ports},
                        ",");
  }
  add_users(options, users);
  export_secrets(options, job);
  if (step.gpu_slots > 1 && role.gpus.count > 0) {
    auto& exported = std::ranges::find(options, "export", &spec::SlurmOption::name)->value;
    exported = fmt::format("{},{}={}", exported.value_or("ALL"), gpu_slot_variable, step.gpu_slot);
  }
  return options;
}

void append_component(Options& options, const Options& component) {
  if (!options.empty()) options.push_back({std::string(separator)});
  options.insert(options.end(), component.begin(), component.end());
}

void require(const JobSpec& job, const Shape& shape, bool exactly) {
  const Role role = job.heterogeneous() ? Role{} : job.roles.front();
  const auto check = [&](std::optional<int> given, int least, int most, const char* noun) {
    if (!given || least == 0 || (*given >= least && (!exactly || *given <= most))) return;
    const std::string placement =
        role.per_node == 0
            ? fmt::format("--ntasks={}", job.ranks())
            : fmt::format("--nodes={} --ntasks-per-node={}", role.nodes, role.tasks_per_node());
    throw InputError(
        "the {} does not fit the job {}: it has {} where the job needs {}; ask for {} "
        "--cpus-per-task={}",
        exactly ? "step" : "allocation", job.name, counted(*given, noun),
        *given < least ? least : most, placement, role.task_cpus());
  };
  check(shape.tasks, job.least_ranks(), job.ranks(), "task");
  check(shape.nodes, role.per_node == 0 ? 0 : role.min_replicas / role.per_node, role.nodes,
        "node");
  check(shape.per_node, role.tasks_per_node(), role.tasks_per_node(), "per-node task");
  check(shape.cpus, role.task_cpus(), INT32_MAX, "per-task CPU");
}

}  // namespace

std::vector<std::string> as_arguments(const Options& options) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : options) {
    const std::string dashed = name == separator ? name : "--" + name;
    arguments.push_back(value ? dashed + "=" + *value : dashed);
  }
  return arguments;
}

// % starts a pattern, unless the name has a backslash anywhere.
std::string literal_output(const std::string& path) {
  const bool patterns = path.find('\\') == std::string::npos;
  return patterns ? join(split(path, '%'), "%%") : join(split(path, '\\'), "\\\\");
}

void exclude(Options& options, const std::vector<std::string>& nodes) {
  if (!nodes.empty()) add_users(options, {{"exclude", join(nodes, ",")}});
}

void bind_typed_gpus(Options& options) {
  const spec::SlurmOption* const asked = spec::find_option(options, "gpus-per-task");
  const auto gpus = spec::Gpus::parse(asked != nullptr ? asked->value.value_or("") : "");
  if (gpus && !gpus->type.empty() && spec::find_option(options, "gpu-bind") == nullptr) {
    add(options, "gpu-bind", fmt::format("per_task:{}", gpus->count));
  }
}

std::vector<Role> components(const JobSpec& job) {
  std::vector<Role> parts;
  for (const Role& role : job.roles) {
    if (parts.empty() || !parts.back().can_share_with(role)) {
      parts.push_back(role);
      continue;
    }
    parts.back().min_replicas += role.min_replicas;
    parts.back().max_replicas += role.max_replicas;
  }
  return parts;
}

Options sbatch_options(const JobSpec& job) {
  Options options;
  for (const Role& role : components(job)) {
    Options component = component_options(job, role);
    if (!options.empty()) drop(component, "error input mail-type mail-user output");
    append_component(options, component);
  }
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
  const Role& role = job.roles.front();
  if (!job.whole_nodes) add(options, "cpus-per-task", role.task_cpus());
  add_memory(options, role, 1);
  add_gpus(options, job.gpu_request, role, 1);
  options.push_back({"no-requeue"});
  Options users = job.slurm;
  add_users(users, role.slurm);
  drop(users,
       "array begin dependency error hold input job-name mail-type nodefile nodelist nodes "
       "ntasks-per-node output requeue");
  if (!partition.empty()) add_users(users, {{"partition", partition}});
  add_users(options, users);
  export_secrets(options, job);
  exclude(options, avoided);
  return options;
}

std::string batch_script(const spec::Submission& submission, const std::string& sgang) {
  std::string script = "#!/bin/bash\n";
  for (const auto& [name, value] : sbatch_options(submission.job)) {
    script += name == separator
                  ? "#SBATCH hetjob\n"
                  : fmt::format("#SBATCH --{}{}\n", name, value ? "=" + for_directive(*value) : "");
  }
  // The job is one line of JSON in a quoted here-document, so bash interprets none of it.
  return script + fmt::format("\nexec {} batch \"$@\" <<'SGANG_JOB'\n{}\nSGANG_JOB\n",
                              spec::quote_for_bash(sgang), spec::encode_submission(submission));
}

std::string joiner_script(const std::string& sgang) {
  return fmt::format("#!/bin/bash\nexec {} agent --join \"$1\"\n", spec::quote_for_bash(sgang));
}

Step replacement(const JobSpec& job, int rank, const std::string& node,
                 const std::vector<int>& ranks_on_node) {
  Step step{.node = node, .mpi = "none", .rank = rank, .gpu_slots = 0};
  const Role* const role = replica_at(job, rank).role;
  for (const int other : ranks_on_node) {
    if (replica_at(job, other).role != role) continue;
    ++step.gpu_slots;
    if (other < rank) ++step.gpu_slot;
  }
  return step;
}

Options srun_options(const JobSpec& job, const Step& step) {
  const std::vector<Role> parts = components(job);
  if (parts.size() == 1) return step_options(job, parts.front(), step, step.tasks);
  if (!step.node.empty()) {
    size_t part = 0;
    for (int rank = step.rank; rank >= parts.at(part).tasks();) rank -= parts[part++].tasks();
    Options options = step_options(job, parts[part], step, step.tasks);
    add(options, "het-group", part);
    return options;
  }
  // Only the first role can be elastic.
  int missing = job.elastic() ? job.ranks() - step.tasks : 0;
  Options options;
  for (const Role& role : parts) {
    append_component(options,
                     step_options(job, role, step, role.tasks() - std::exchange(missing, 0)));
  }
  return options;
}

int ranks_in(const JobSpec& job, int nodes, int tasks) {
  const Role first = components(job).front();
  const int per_node = first.tasks_per_node();
  return job.ranks() - first.tasks() +
         std::clamp(per_node != 0 && nodes != 0 ? nodes * per_node : tasks, first.least_tasks(),
                    first.tasks());
}

void require_room(const JobSpec& job, const Shape& shape) { require(job, shape, false); }
void require_fit(const JobSpec& job, const Shape& shape) { require(job, shape, true); }

}  // namespace sgang::plan
