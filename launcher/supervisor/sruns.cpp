#include "launcher/supervisor/sruns.h"

#include <csignal>

#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/command/launchers.h"
#include "launcher/command/shell_words.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/task.h"
#include "launcher/slurm/client.h"
#include "launcher/slurm/mpi.h"

namespace sgang::supervisor {
namespace {

// This is shown for ranks that never started. If a node cannot open their files, srun exits with 0,
// and in later releases with 1.
std::string ending_of(const process::Exit& exit, const spec::JobSpec& job) {
  std::vector<std::string> files;
  for (const auto& [name, value] : job.srun) {
    if (spec::has_patterns(name)) files.push_back(fmt::format("srun.{}", name));
  }
  if (files.empty() || exit.status() > 1) return exit.text();
  return fmt::format("{}, as it {} when a node cannot open {}", exit.text(),
                     exit.ok() ? "does" : "may", join(files, " or "));
}

}  // namespace

std::optional<HookFailure> prepare_srun_files(const Hooks& hooks, bool foreground) {
  try {
    for (const auto& [name, value] : hooks.srun_options()) {
      const auto directory = spec::output_directory(name, value.value_or(""));
      try {
        if (directory) make_directories(*directory);
      } catch (const Error& error) {
        // A login node need not see what the nodes do.
        if (!foreground) throw InputError("srun.{}: {}", name, error.what());
      }
    }
  } catch (const InputError& error) {
    return HookFailure{error.what(), exit_bad_input};
  }
  return std::nullopt;
}

std::string mpi_of(const spec::JobSpec& job, process::Environment environment) {
  if (const auto* chosen = spec::find_option(job.srun, "mpi")) return chosen->value.value_or("");
  if (job.on_mpi()) return slurm::mpi_for_open_mpi(environment);
  // PMIx loads its parts from where they are on the host.
  if (job.train && !spec::all_images(job).empty()) return "none";
  // Slurm's plugin mixes up the nodes when a later component has an earlier one.
  if (job.train && job.heterogeneous()) return "none";
  if (job.train) return slurm::has_mpi("pmix") ? "pmix" : "none";
  if (job.once) return "none";
  if (job.per_node || !plan::needs_mpi(job.framework)) return "";
  const spec::Command& command = job.command_of(job.roles.front());
  std::vector<std::string> words = command.arguments;
  for (const spec::SimpleCommand& simple : spec::simple_commands(command.script)) {
    if (!spec::find_launcher(words)) words = simple.words;
  }
  plan::apply_usable_env(job, environment);
  const fs::path directory = host::hook_directory(job, environment);
  // An image has an MPI of its own.
  if (job.framework == spec::Framework::mpi && job.ranks() > 1 && spec::all_images(job).empty())
    slurm::require_way_to_start_mpi(words, environment, directory);
  return slurm::mpi_for(words, environment, directory);
}

Sruns::Sruns(const spec::JobSpec& job, const Allocation& allocation, const Hooks& hooks,
             fs::path record, store::Contact contact)
    : job_(job),
      ranks_(allocation.ranks),
      hooks_(hooks),
      record_(std::move(record)),
      contact_(std::move(contact)),
      pty_(allocation.foreground && spec::find_option(job.srun, "pty") != nullptr),
      input_(allocation.foreground && !job.train && !pty_) {}

void Sruns::launch(const action::Launch& launch) {
  start(launch.launch, {.tasks = ranks_, .mpi = launch.mpi});
}

void Sruns::launch(const action::LaunchOne& launch) {
  start(launch.launch, plan::replacement(job_, launch.rank, launch.node, launch.ranks_on_node));
}

void Sruns::start(uint64_t number, const plan::Step& step) {
  process::Command srun{.environment = plan::for_own_step(job_, hooks_.environment()),
                        .descriptors = {{STDIN_FILENO, pty_ ? STDIN_FILENO : input_.descriptor()}},
                        .own_group = !pty_};
  if (step.gpu_slot > 0) srun.environment = plan::without_gpu_binding(std::move(srun.environment));
  srun.environment[protocol::variables::ports] = job_.ports.text();
  srun.environment[protocol::variables::port] = std::to_string(contact_.port);
  srun.environment[protocol::variables::secret] = contact_.secret;
  srun.environment[protocol::variables::launch] = std::to_string(number);
  srun.environment[protocol::variables::record] = record_;
  try {
    spec::JobSpec job = job_;
    job.srun = hooks_.srun_options();
    srun.arguments = plan::as_arguments(plan::srun_options(job, step));
    srun.arguments.insert(srun.arguments.begin(), "srun");
    srun.arguments.insert(srun.arguments.end(), {process::sgang_program(), "agent"});
    running_[number] = process::spawn(srun);
  } catch (const Error& error) {
    failed_.emplace_back(event::SrunEnded{number, fmt::format("failed: {}", error.what())});
  }
}

void Sruns::probe_nodes() {
  try {
    probe_.emplace(plan::components(job_).size(), plan::for_own_step(job_, hooks_.environment()));
  } catch (const Error&) {
    failed_.emplace_back(event::NodesProbed{});
  }
}

// On SIGTERM srun has Slurm kill its tasks.
void Sruns::end_all() {
  for (const auto& [number, pid] : std::exchange(running_, {})) ::kill(pid, SIGTERM);
}

void Sruns::check(std::vector<Event>& events) {
  input_.relay();
  for (Event& failure : std::exchange(failed_, {})) events.push_back(std::move(failure));
  std::erase_if(running_, [&](const auto& srun) {
    const auto exit = process::try_wait(srun.second);
    if (exit) events.emplace_back(event::SrunEnded{srun.first, ending_of(*exit, job_)});
    return exit.has_value();
  });
  if (auto dead = probe_ ? probe_->dead_nodes() : std::nullopt) {
    events.emplace_back(event::NodesProbed{*std::move(dead)});
    probe_.reset();
  }
}

}  // namespace sgang::supervisor
