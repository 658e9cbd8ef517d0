#include "launcher/jobfile/keys/keys.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/sbatch_options.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/keys/node_setup_key.h"
#include "launcher/jobfile/keys/resource_keys.h"
#include "launcher/jobfile/keys/slurm_options.h"
#include "launcher/jobfile/keys/srun_options.h"
#include "launcher/jobfile/keys/train_keys.h"

namespace sgang::spec {
namespace {

using Kind = yaml::Node::Kind;

constexpr int most_replicas = 100'000;

Command read_command(const Field& field) {
  if (field.is(Kind::scalar) && !trim(field.node().text).empty()) return {.script = field.text()};
  if (!field.is(Kind::list) || field.node().children.empty()) {
    field.expected("a list of at least one argument, or a line for bash");
  }
  const yaml::Node& first = field.node().children.front();
  if (first.text.find(' ') != std::string::npos && first.text.find('/') > first.text.find(' ')) {
    first.location.refuse("{} would be one program's name; put commas between the arguments",
                          quote(first.text));
  }
  Command command;
  for (const Field& item : field.items()) command.arguments.push_back(item.expandable());
  return command;
}
Json write_command(const Command& command) {
  return command.script.empty() ? when(!command.empty(), command.arguments) : Json(command.script);
}

void read_replicas(const Field& field, Target t) {
  if (!field.is(Kind::map)) {
    t.role.min_replicas = t.role.max_replicas = field.count(1, most_replicas);
    return;
  }
  t.role.max_replicas = 0;
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (key != "min" && key != "max") entry.unknown({"min", "max"});
    (key == "min" ? t.role.min_replicas : t.role.max_replicas) = entry.count(1, most_replicas);
  }
  if (t.role.max_replicas < t.role.min_replicas) {
    field.node().key_location.refuse("{} needs a max that is at least its min", field.path());
  }
}
Json write_replicas(Target t) {
  if (t.role.min_replicas == t.role.max_replicas) return t.role.max_replicas;
  return {{"min", t.role.min_replicas}, {"max", t.role.max_replicas}};
}

void read_signal(const Field& field, Target t) {
  std::string name = lower(trim(field.text()));
  if (name.starts_with("sig")) name.erase(0, 3);
  std::vector<std::string> names;
  for (const auto& [known, number] : warning_signals()) {
    if (lower(known) == name) return void(t.job.restart.signal = known);
    names.push_back(known);
  }
  field.expected("one of " + join(names, ", "));
}

void read_exit_codes(const Field& field, Target t) {
  for (const Field& item : field.items())
    t.job.restart.requeue_on_exit.push_back(item.count(1, 255));
}

void read_gpus(const Field& field, Target t) {
  const auto gpus = Gpus::parse(field.text());
  if (!gpus || gpus->count > 64) {
    field.expected("a count from 0 to 64, or a type and a count such as \"a100:1\"");
  }
  t.role.gpus = *gpus;
}

Json write_gpus(Target t) {
  const auto& [count, type] = t.role.gpus;
  return type.empty() ? Json(count) : Json(fmt::format("{}:{}", type, count));
}

void read_memory(const Field& field, Target t) {
  const bool all = field.is(Kind::scalar) && lower(field.text()) == "all";
  t.role.memory = all ? Mebibytes{0} : field.memory();
}
Json write_memory(Target t) {
  if (!t.role.memory) return {};
  return *t.role.memory == Mebibytes{0} ? "all" : format_memory(*t.role.memory);
}

void read_every(const Field& field, Target t) {
  if (field.is(Kind::scalar) && parse_real(field.text())) {
    t.job.checkpoint.every_steps = field.whole(1, most_steps);
  } else {
    t.job.checkpoint.every_seconds = static_cast<uint64_t>(field.duration().count());
  }
}
Json write_every(Target t) {
  const engine::CheckpointConfig& checkpoint = t.job.checkpoint;
  if (!t.job.takes_steps()) return {};
  if (checkpoint.every_steps != 0) return checkpoint.every_steps;
  return format_duration(Seconds(checkpoint.every_seconds));
}

Variables read_env(const Field& field) {
  Variables env;
  for (const Field& entry : field.entries()) {
    const std::string& name = entry.node().key;
    if (!is_variable_name(name)) {
      entry.node().key_location.refuse("{} cannot be the name of a variable", quote(name));
    }
    env.emplace_back(name, entry.is(Kind::null) ? std::nullopt : std::optional(entry.expandable()));
  }
  return env;
}
Json write_env(const Variables& env) {
  if (env.empty()) return {};
  // The names differ, and `json[name]` would search them all for each.
  Json::object_t entries;
  entries.reserve(env.size());
  for (const auto& [name, value] : env) entries.emplace_back(name, Json(value));
  return entries;
}

Json write_options(const SlurmOptions& options, bool (*known)(std::string_view)) {
  Json json;
  for (const auto& [name, value] : options) {
    json[known(name) ? name : "--" + name] = value ? Json(*value) : Json(true);
  }
  return json;
}

// A list is one line for each item.
std::string read_script(const Field& field) {
  std::vector<std::string> lines;
  for (const Field& item : field.items()) lines.push_back(item.text());
  return join(lines, "\n");
}

std::vector<std::string> read_module_names(const Field& field) {
  std::vector<std::string> names;
  for (const Field& item : field.items()) {
    for (const std::string& name : split(item.joined_line(), ' ')) {
      if (name.starts_with('-') || name.find('$') != std::string::npos) {
        item.expected("the name of a module, such as cuda/12.4");
      }
      if (!name.empty()) names.push_back(name);
    }
  }
  return names;
}

void read_modules(const Field& field, Target t) {
  Modules& modules = t.job.modules;
  if (!field.is(Kind::map)) return void(modules.load = read_module_names(field));
  for (const Field& entry : field.entries()) {
    const std::string& key = entry.node().key;
    if (key != "purge" && key != "use" && key != "load") entry.unknown({"purge", "use", "load"});
    if (entry.is(Kind::null)) continue;
    if (key == "purge") modules.purge = entry.boolean();
    if (key == "load") modules.load = read_module_names(entry);
    if (key != "use") continue;
    for (const Field& item : entry.items()) modules.use.push_back(item.file_path(t.job.directory));
  }
}

Json write_modules(Target t) {
  const auto& [purge, use, load] = t.job.modules;
  return when(!t.job.modules.empty(), Json{{"purge", purge}, {"use", use}, {"load", load}});
}

void read_launch(const Field& field, Target t) {
  const std::string word = field.choice({"per-rank", "per-node", "once"});
  t.job.per_node = word == "per-node";
  t.job.once = word == "once";
}

RestartPolicy read_policy(const Field& field) {
  // As Kubeflow spells them.
  const std::string word = field.is(Kind::scalar) ? lower(field.text()) : "";
  if (word == "onfailure") return RestartPolicy::on_failure;
  if (word == "exitcode") return RestartPolicy::exit_code;
  return field.choice<RestartPolicy>();
}

// clang-format off
std::vector<Key> general_keys() {
  using F = const Field&;
  return {
    {"name", "Names the job and its records. Up to 64 letters, digits, `.`, `_` and `-`. Required.",
     [](F f, Target t) { t.job.name = f.text(); },
     [](Target t) { return when(!t.job.name.empty(), t.job.name); }},
    {"slurm", "sbatch's long options, such as `{partition: gpu, time: 2h}`.",
     [](F, Target) { /* read last, to be checked against the roles */ },
     [](Target t) { return write_options(t.job.slurm, is_sbatch_option); }},
    {"srun", "srun's long options, such as `{cpu-bind: cores}`.",
     [](F f, Target t) { t.job.srun = read_srun_options(f); },
     [](Target t) { return write_options(t.job.srun, is_srun_option); }},
    {"gpu_request", "How to ask Slurm for GPUs: `auto`, `gres`, `gpus-per-node` or `gpus-per-task`.",
     [](F f, Target t) { t.job.gpu_request = f.choice<GpuRequest>(); },
     [](Target t) { return Json(t.job.gpu_request); }},

    {"roles.*.replicas", "How many processes, or a [range](recovery.md#elastic-jobs) such as `{min: 2, max: 8}`.",
     read_replicas, write_replicas},
    {"roles.*.nodes", "How many nodes. Without it and `per_node`, Slurm places the replicas.",
     [](F f, Target t) { t.role.nodes = f.count(1, most_replicas); },
     [](Target t) { return when(t.role.nodes != 0, t.role.nodes); }},
    {"roles.*.per_node", "Replicas on each node.",
     [](F f, Target t) { t.role.per_node = f.count(1, 4096); },
     [](Target t) { return when(t.role.per_node != 0, t.role.per_node); }},
    {"roles.*.cpus", "CPUs for each replica. The engine runs a thread on each.",
     [](F f, Target t) { t.role.cpus = f.count(1, 4096); },
     [](Target t) { return when(!t.job.whole_nodes, t.role.cpus); }},
    {"roles.*.gpus", "GPUs for each replica: for `train`, 0 or 1. `\"a100:1\"` names a type.",
     read_gpus, write_gpus},
    {"roles.*.memory", "Memory for each replica, or `all` of each node.", read_memory, write_memory},
    {"roles.*.command", "This role's own `command`.",
     [](F f, Target t) { t.role.command = read_command(f); },
     [](Target t) { return write_command(t.role.command); }},
    {"roles.*.restart", "This role's own `restart.policy`.",
     [](F f, Target t) { t.role.restart = read_policy(f); },
     [](Target t) { return Json(t.role.restart); }},
    {"roles.*.slurm", "This role's own `partition`, `constraint`, `qos`, `reservation` or `nodelist`.",
     [](F f, Target t) { t.role.slurm = read_role_options(f); },
     [](Target t) { return write_options(t.role.slurm, is_sbatch_option); }},
    {"roles.*.env", "More `env`, for this role alone.",
     [](F f, Target t) { t.role.env = read_env(f); },
     [](Target t) { return write_env(t.role.env); }},
    {"roles.*.workdir", "This role's own `workdir`.",
     [](F f, Target t) { t.role.workdir = f.file_path(t.job.directory); },
     [](Target t) { return given_text(t.role.workdir); }},

    {"checkpoint.dir", "Where checkpoints go. By default the job's own folder in `$SGANG_HOME/checkpoints`.",
     [](F f, Target t) { t.job.checkpoint.dir = f.file_path(t.job.directory); },
     [](Target t) { return when(!t.job.checkpoint.dir.empty(), t.job.checkpoint.dir); }},
    {"checkpoint.every", "For `train`, `sgang.Run` and rescue (`sgang.keep`, Trainer, Lightning): a number of steps, or a time.", read_every, write_every},
    {"checkpoint.keep", "For `train`, `sgang.Run` and `sgang.keep`: how many of the newest to keep.",
     [](F f, Target t) { t.job.checkpoint.keep = f.whole(1, 1'000'000); },
     [](Target t) { return when(t.job.takes_steps(), t.job.checkpoint.keep); }},
    {"reproducible", "For a `command` with `sgang.Run`: the same weights, bit for bit, on any number of ranks.",
     [](F f, Target t) { t.stepping().reproducible = f.boolean(); },
     [](Target t) { return t.job.stepping ? Json(t.job.stepping->reproducible) : Json(); }},
    {"shards", "With that: the parts of a batch, and so the most workers. 8 by default.",
     [](F f, Target t) { t.stepping().shards = f.whole(1, 4096); },
     [](Target t) { return t.job.stepping && t.job.stepping->reproducible ? Json(t.job.stepping->shards) : Json(); }},

    {"command", "Your own program, in place of `train`: a list of arguments, or a line for bash.",
     [](F f, Target t) { t.job.command = read_command(f); },
     [](Target t) { return write_command(t.job.command); }},
    {"framework", "Whose variables the ranks get: `pytorch`, `tensorflow`, `deepspeed`, `horovod`, `mpi`, `lightning` or `jax`.",
     [](F f, Target t) { t.job.framework = f.choice<Framework>(); },
     [](Target t) { return when(t.job.framework != Framework::none, t.job.framework); }},
    {"launch", "Who runs the command: `per-rank`, `per-node` or `once`. A [launcher](launchers.md#who-runs-the-command) in it may change the default.",
     read_launch,
     [](Target t) { return Json(t.job.once ? "once" : t.job.per_node ? "per-node" : "per-rank"); }},
    {"modules", "Environment modules to load: a list, or `{purge: true, use: [DIR], load: [...]}`.",
     read_modules, write_modules},
    {"setup", "Lines for a login bash, once in each allocation. Its exports reach the ranks.",
     [](F f, Target t) { t.job.setup = read_script(f); },
     [](Target t) { return given_text(t.job.setup); }},
    {"node_setup", "Lines for bash, once on each node, before its ranks start; or [a map of programs](images.md#programs-before-the-ranks).",
     [](F f, Target t) { f.is(Kind::map) ? read_setup_programs(f, t.job) : void(t.job.node_setup = read_script(f)); },
     write_node_setup},
    {"teardown", "Lines for bash, when the job has succeeded, failed or been cancelled.",
     [](F f, Target t) { t.job.teardown = read_script(f); },
     [](Target t) { return given_text(t.job.teardown); }},
    {"teardown_timeout", "How long `teardown` may take.",
     [](F f, Target t) { t.job.teardown_timeout = f.duration(); },
     [](Target t) { return Json(format_duration(t.job.teardown_timeout)); }},
    {"env", "Variables for every rank. `null` unsets one.",
     [](F f, Target t) { t.job.env = read_env(f); },
     [](Target t) { return write_env(t.job.env); }},
    {"workdir", "Where the ranks start. By default, beside the job file.",
     [](F f, Target t) { t.job.workdir = f.file_path(t.job.directory); },
     [](Target t) { return when(!t.job.workdir.empty(), t.job.workdir); }},

    {"fabric", "The network between nodes: `auto`, `infiniband`, `roce`, `tcp`, or `none` to set no variable.",
     [](F f, Target t) { t.job.fabric = f.choice<Fabric>(); },
     [](Target t) { return Json(t.job.fabric); }},
    {"collectives", "What carries the collectives of the engine and of sgang's library: `auto`, `ucx`, `nccl` or `mpi`.",
     [](F f, Target t) { t.job.collectives = f.choice<engine::Collectives>(); },
     [](Target t) { return Json(t.job.collectives); }},
    {"success", "Who must exit with 0 for the job to succeed: `all`, a role, or a replica such as `worker-0`.",
     [](F f, Target t) { t.job.success = f.text(); },
     [](Target t) { return Json(t.job.success); }},
    {"linger", "How long the other ranks then get to end by themselves, before they are told to stop.",
     [](F f, Target t) { t.job.linger = f.duration(); },
     [](Target t) { return t.job.linger ? Json(format_duration(*t.job.linger)) : Json(); }},
    {"deadline", "The job fails this long after it first started, restarts and requeues included.",
     [](F f, Target t) { t.job.deadline = f.duration(); },
     [](Target t) { return t.job.deadline ? Json(format_duration(*t.job.deadline)) : Json(); }},

    {"restart.policy", "`on-failure`, `never`, `always` or `exit-code`.",
     [](F f, Target t) { t.job.restart.policy = read_policy(f); },
     [](Target t) { return Json(t.job.restart.policy); }},
    {"restart.max", "Restarts before the job fails. For `train`, `sgang.Run` and rescue, progress resets the count.",
     [](F f, Target t) { t.job.restart.max = f.count(0, 1'000'000); },
     [](Target t) { return Json(t.job.restart.max); }},
    {"restart.requeue", "Most requeues at the time limit. By default none for a `command`, and no cap for `train`, `sgang.Run` and rescue.",
     [](F f, Target t) { t.job.restart.requeue = f.count(0, 1'000'000); },
     [](Target t) { return Json(t.job.restart.requeue); }},
    {"restart.signal", "What tells a `command` to save and exit.",
     read_signal, [](Target t) { return Json(t.job.restart.signal); }},
    {"restart.grace", "How long the ranks get to save and exit.",
     [](F f, Target t) { t.job.restart.grace = f.duration(); },
     [](Target t) { return Json(format_duration(t.job.restart.grace)); }},
    {"restart.requeue_on_exit", "Exit codes by which a `command` asks to be requeued.",
     read_exit_codes,
     [](Target t) { return when(!t.job.restart.requeue_on_exit.empty(), t.job.restart.requeue_on_exit); }},
    {"restart.silence", "How long a rank may be frozen or out of reach before it is evicted.",
     [](F f, Target t) { t.job.restart.silence = f.duration(); },
     [](Target t) { return Json(format_duration(t.job.restart.silence)); }},
    {"restart.stall", "How long `train` or `sgang.Run` may go without a step before the rank that holds it up is evicted.",
     [](F f, Target t) { t.job.restart.stall = f.duration(); },
     [](Target t) { return Json(format_duration(t.job.restart.stall)); }},
    {"restart.rescue", "Whether Trainer, Lightning and `sgang.keep` loops start again from the state that they had, and not from a checkpoint.",
     [](F f, Target t) { t.job.restart.rescue = f.boolean(); },
     [](Target t) { return Json(t.job.restart.rescue); }},
    {"restart.standby", "Whether a rescued program has a standby process, which has done its imports.",
     [](F f, Target t) { t.job.restart.standby = f.boolean(); },
     [](Target t) { return Json(t.job.restart.standby); }},
  };
}
// clang-format on

}  // namespace

const std::vector<Key>& keys() {
  static const std::vector<Key> table = [] {
    std::vector<Key> all = general_keys();
    for (const Key& key : resource_keys()) {
      const std::string_view next = key.path.starts_with("roles.") ? "checkpoint.dir" : "fabric";
      all.insert(std::ranges::find(all, next, &Key::path), key);
    }
    const std::vector<Key> train = train_keys();
    all.insert(std::ranges::find(all, "checkpoint.dir", &Key::path), train.begin(), train.end());
    return all;
  }();
  return table;
}

Json default_of(const Key& key) {
  // A key that applies only beside another has its default there.
  const std::vector<engine::TrainConfig> samples{
      {},
      {.model = {engine::ModelKind::bert},
       .precision = engine::Precision::fp16,
       .strategy = engine::StrategyKind::ps},
      {.schedule = {.type = engine::ScheduleType::linear, .warmup = 1},
       .strategy = engine::StrategyKind::zero1},
      {.strategy = engine::StrategyKind::ps, .ps = {.async = true}}};
  for (const engine::TrainConfig& train : samples) {
    JobSpec job{.train = train};
    Role role;
    if (Json value = key.write({job, role}); !value.is_null()) return value;
  }
  return {};
}

}  // namespace sgang::spec
