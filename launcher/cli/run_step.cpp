#include <algorithm>

#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/cli/continuing.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/run.h"
#include "launcher/cli/site_files.h"
#include "launcher/cli/site_settings.h"
#include "launcher/cli/unsupervised.h"
#include "launcher/command/launch_choice.h"
#include "launcher/jobfile/field.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/plan.h"
#include "launcher/rank/task.h"
#include "launcher/slurm/client.h"
#include "launcher/slurm/mpi.h"
#include "launcher/slurm/nodes.h"
#include "launcher/store/home.h"
#include "launcher/supervisor/rendezvous.h"

namespace sgang::cli {
namespace {

using Component = RunArguments::Component;

bool has_option(const Component& component, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) {
    return spec::find_option(component.options, name) != nullptr;
  });
}

int gpus_per_node(const Component& component) {
  for (const auto& [name, value] : component.options) {
    const std::string text = value.value_or("");
    if (name != "gpus-per-node" && !(name == "gres" && text.starts_with("gpu:"))) continue;
    return spec::Gpus::parse(text.substr(name == "gres" ? 4 : 0)).value_or(spec::Gpus{}).count;
  }
  return 0;
}

// Those that say where a new allocation goes, and who pays for it.
void add_site_options(Component& component) {
  const yaml::Node* const options = site().defaults.find("slurm");
  for (const char* name : {"partition", "account", "qos", "constraint", "reservation"}) {
    const yaml::Node* const value = options != nullptr ? options->find(name) : nullptr;
    if (value == nullptr || has_option(component, {name}) || slurm::current_job()) continue;
    component.options.push_back({name, spec::Field(*value, name).joined_line()});
  }
}

bool allocation_has_room(int ranks) {
  const auto tasks = to_number<int>(get_env("SLURM_NTASKS").value_or(""));
  return !slurm::current_job() || !tasks || *tasks >= ranks;
}

int ranks_of(const spec::Launcher& launcher) {
  return launcher.ranks != 0 ? launcher.ranks
                             : std::max(launcher.nodes, launcher.least_nodes) * launcher.per_node;
}

// What the launcher asks for, where srun has not been told.
void size_by_launcher(const spec::Launcher& launcher, Component& component) {
  // An allocation that was made for one launcher, or one on each node, has room for no more tasks.
  if (slurm::current_job() &&
      (launcher.runs_per_node() ||
       !allocation_has_room(std::max(ranks_of(launcher), launcher.per_node))))
    return;
  // So does a step that is one of several which the user has wired together.
  if (has_option(component, {"ntasks", "ntasks-per-node"}) && launcher.runs_per_node() &&
      !launcher.master.empty())
    return;
  const auto add = [&](const char* name, int count) {
    if (count != 0 && !has_option(component, {name})) {
      component.options.push_back({name, std::to_string(count)});
    }
  };
  const bool by_gpus =
      launcher.counts != spec::Launcher::Counts::nothing && !launcher.runs_per_node();
  const int each = by_gpus ? gpus_per_node(component) : launcher.per_node;
  const spec::SlurmOption* const tasks = spec::find_option(component.options, "ntasks");
  if (tasks == nullptr || tasks->value != "1")
    add("nodes", std::max(launcher.nodes, launcher.least_nodes));
  if (!has_option(component, {"ntasks", "ntasks-per-node"})) {
    if (!has_option(component, {"nodes"}) || launcher.nodes == 0 || !launcher.runs_per_node())
      add("ntasks", ranks_of(launcher));
    add("ntasks-per-node", each);
  }
  const bool has_gpus = has_option(component, {"gres", "gpus", "gpus-per-node", "gpus-per-task",
                                               "gpus-per-socket", "tres-per-task"});
  if (launcher.uses_gpus && !has_gpus && !slurm::current_job() && slurm::has_gpus()) {
    const int on_node = launcher.nodes <= 1 && each == 0 ? launcher.ranks : each;
    component.options.push_back({"gres", fmt::format("gpu:{}", std::max(on_node, 1))});
  }
}

// 0 if that is left to srun.
int nodes_of(const Component& component) {
  if (const spec::SlurmOption* const nodes = spec::find_option(component.options, "nodes"))
    return to_number<int>(nodes->value.value_or("")).value_or(0);
  if (has_option(component, {"ntasks", "nodelist", "nodefile", "het-group"})) return 0;
  return to_number<int>(get_env("SLURM_JOB_NUM_NODES").value_or("")).value_or(0);
}

// Settles who runs a command that has launchers. True if it has any.
bool arrange_launchers(Component& component, spec::JobSpec& shared) {
  const spec::SlurmOption* const directory = spec::find_option(component.options, "chdir");
  const spec::Launches launches = rank::launches_in_step(
      component.command, directory != nullptr ? directory->value.value_or(".") : ".",
      shared.framework);
  if (launches.all.empty()) return false;
  if (!spec::always_launches(launches) || shared.per_node) return true;
  const spec::FoundLaunch& launch = launches.largest();
  const spec::Launcher& launcher = launch.launcher;
  if (!launcher.error.empty() && launch.literal) throw InputError("{}", launcher.error);
  // One process may as well be meant for each task, so a step of several is refused when it starts.
  if (spec::launches_once(launches) && launcher.ranks != 1) {
    const spec::Difference difference = spec::difference_in_every_rank(launches, 0, 0, {});
    shared.once = (difference && !(difference.tolerable && launch.direct)) ||
                  !allocation_has_room(std::max(ranks_of(launcher), launcher.per_node));
  }
  // Behind a script, a framework's variables would replace those by which the user has wired it.
  if (shared.framework == spec::Framework::none && !shared.once &&
      (launch.direct || plan::needs_mpi(launcher.framework)))
    shared.framework = launcher.framework;
  // With resources for each task, a script's launcher is meant to have one task to itself.
  if (spec::counts_are_certain(launches) &&
      (launch.direct || !has_option(component, {"cpus-per-task", "gpus-per-task"})))
    size_by_launcher(launcher, component);
  if (const std::string cause = spec::repeated_node_rank(launcher, nodes_of(component));
      !cause.empty())
    throw InputError("{}", cause);
  if (const std::string cause = spec::unseen_launcher(launches, nodes_of(component));
      shared.once && !cause.empty())
    throw InputError("{}", cause);
  // A launcher ends the other ranks when one fails. Under an MPI, Slurm does.
  if (!launcher.standalone && !plan::needs_mpi(shared.framework) &&
      !has_option(component, {"kill-on-bad-exit"}))
    component.options.push_back({"kill-on-bad-exit", "1"});
  if (shared.once && !has_option(component, {"mpi"})) component.options.push_back({"mpi", "none"});
  if (shared.once && !has_option(component, {"gpu-bind"}) &&
      (has_option(component, {"gpus-per-task"}) || get_env("SLURM_GPUS_PER_TASK"))) {
    component.options.push_back({"gpu-bind", "none"});
  }
  return true;
}

// The job of the allocation around us, which the plugin has checked.
std::optional<spec::JobSpec> inherited_job() {
  const auto text = get_env(protocol::variables::job);
  return text ? std::optional(spec::decode_submission(*text).job) : std::nullopt;
}

// Makes `run` that of `sgang run FILE -- COMMAND`, if the file needs more than a step can give.
bool needs_supervisor(const spec::JobFile& file, RunArguments& run) {
  plan::Request request{"srun"};
  for (const Component& component : run.components) {
    for (const auto& [name, value] : component.options) request.options[name] = value.value_or("");
  }
  const auto unmet = unmet_in_step(file, request);
  if (!unmet) return false;
  Component& only = run.components.front();
  if (run.components.size() > 1 || has_option(only, {"multi-prog", "bcast"})) {
    file.where(unmet->key)
        .refuse(
            "a step of several programs cannot give a job {}; give each role its command, and "
            "use `sgang run FILE`",
            unmet->what);
  }
  const std::vector<std::string>& command = only.command;
  if (command.size() == 2 && fs::path(command[0]).filename() == "sgang" && command[1] == "engine")
    only.command.clear();
  run.job.files = {run.plugin_job};
  return true;
}

}  // namespace

std::string escape_colon(const std::string& word) {
  return !word.empty() && word.find_first_not_of(':') == std::string::npos ? word + ":" : word;
}

std::string unescape_colon(const std::string& word) {
  return !word.empty() && word.find_first_not_of(':') == std::string::npos ? word.substr(1) : word;
}

int run_step(RunArguments run) {
  slurm::require_command("srun");
  std::optional<spec::JobSpec> job;
  if (run.plugin_job.empty()) {
    job = inherited_job();
  } else if (run.plugin_job != "none") {
    const spec::JobFile file = read_one_job({.files = {run.plugin_job}});
    if (needs_supervisor(file, run)) return run_job(std::move(run));
    job = job_for_steps(file);
  }
  spec::JobSpec shared = job.value_or(spec::JobSpec{});
  if (const auto name = get_env(protocol::variables::framework);
      !run.framework && name && lower(*name) != "none") {
    run.framework = checked_framework(protocol::variables::framework, *name);
  }
  if (run.framework && *run.framework != spec::Framework::none) shared.framework = *run.framework;
  bool wrapped = true;
  bool launches = false;
  shared.once = false;
  for (Component& component : run.components) {
    // These two look at the program that srun is given.
    wrapped &= !has_option(component, {"multi-prog", "bcast"});
    if (wrapped) launches |= arrange_launchers(component, shared);
  }
  const std::vector<std::string>& last = run.components.back().command;
  if (last.empty() && !has_option(run.components[0], {"version"})) {
    throw InputError("sgang run needs a command or a job file; see `sgang run --help`");
  }
  if (!wrapped && (job || shared.framework != spec::Framework::none)) {
    throw InputError(
        "with --multi-prog or --bcast only the plugin can set the tasks up: srun "
        "--sgang-framework");
  }

  process::Command srun{{"srun"}, plan::without_plugin(process::current_environment())};
  for (Component& component : run.components) {
    const std::vector<std::string>& command = component.command.empty() ? last : component.command;
    if ((shared.on_mpi() || plan::needs_mpi(shared.framework)) && !has_option(component, {"mpi"})) {
      if (shared.framework == spec::Framework::mpi)
        slurm::require_way_to_start_mpi(command, srun.environment, ".");
      const std::string mpi = shared.on_mpi() ? slurm::mpi_for_open_mpi(srun.environment)
                                              : slurm::mpi_for(command, srun.environment, ".");
      if (!mpi.empty()) component.options.push_back({"mpi", mpi});
    }
    if (!last.empty() && !has_option(component, {"job-name"}) &&
        (slurm::current_job() || !get_env("SLURM_JOB_NAME"))) {
      component.options.push_back({"job-name", fs::path(command[0]).filename()});
    }
    add_site_options(component);
    plan::bind_typed_gpus(component.options);
    if (srun.arguments.size() > 1) srun.arguments.emplace_back(":");
    for (std::string& word : plan::as_arguments(component.options))
      srun.arguments.push_back(std::move(word));
    if (component.command.empty()) continue;
    if (wrapped)
      srun.arguments.insert(srun.arguments.end(), {process::sgang_program(), "task",
                                                   std::string(enum_name(shared.framework))});
    for (const std::string& word : command)
      srun.arguments.push_back(wrapped ? escape_colon(word) : word);
  }
  slurm::allocate_on_chosen_cluster(srun);
  if (job) {
    start_step(*job, last);
    srun.environment[protocol::variables::job] = spec::encode_submission({*job});
  }
  const bool meets = shared.once || (launches && shared.framework != spec::Framework::mpi);
  if (meets || rank::needs_rendezvous(shared.framework, job.has_value())) {
    shared.ports = site_ports();
    srun.environment[protocol::variables::rendezvous] =
        supervisor::open_rendezvous(shared, ::getpid());
  }
  process::replace_with(srun);
}

}  // namespace sgang::cli
