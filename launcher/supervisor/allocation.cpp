#include "launcher/supervisor/allocation.h"

#include <csignal>

#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/command/launchers.h"
#include "launcher/command/shell_words.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/task.h"
#include "launcher/slurm/mpi.h"

namespace sgang::supervisor {
namespace {

// An admin may change the time limit.
constexpr Duration query_interval = 10min;
constexpr Duration joiner_interval = 2s;

template <typename T>
bool has_answer(const std::future<T>& future) {
  return future.valid() && future.wait_for(0s) == std::future_status::ready;
}

int number_in(const char* variable) {
  return to_number<int>(get_env(variable).value_or("")).value_or(0);
}

}  // namespace

Allocation::Allocation(const spec::JobSpec& job, Journal& journal, const Hooks& hooks,
                       store::Contact contact, bool foreground)
    : job_(job),
      journal_(journal),
      hooks_(hooks),
      contact_(std::move(contact)),
      pty_(foreground && spec::find_option(job.srun, "pty") != nullptr),
      input_(foreground && !job.train && !pty_),
      id_(slurm::current_job().value_or(slurm::JobId{})) {}

Allocation::~Allocation() { end_launches(); }

int Allocation::ranks() const {
  return plan::ranks_in(job_, number_in("SLURM_JOB_NUM_NODES"), number_in("SLURM_NTASKS"));
}

std::string Allocation::mpi() const {
  if (const auto* chosen = spec::find_option(job_.srun, "mpi")) return chosen->value.value_or("");
  // PMIx loads its parts from where they are on the host.
  if (job_.train && !spec::all_images(job_).empty()) return "none";
  // Slurm's plugin mixes up the nodes when a later component has an earlier one.
  if (job_.train && job_.heterogeneous()) return "none";
  if (job_.train) return slurm::has_mpi("pmix") ? "pmix" : "none";
  if (job_.per_node || !plan::needs_mpi(job_.framework)) return "";
  const spec::Command& command = job_.command_of(job_.roles.front());
  std::vector<std::string> words = command.arguments;
  for (const spec::SimpleCommand& simple : spec::simple_commands(command.script)) {
    if (!spec::find_launcher(words)) words = simple.words;
  }
  process::Environment environment = hooks_.environment();
  plan::apply_usable_env(job_, environment);
  return slurm::mpi_for(words, environment, host::hook_directory(job_, environment));
}

std::string Allocation::exports_for_agents() const {
  if (spec::find_option(job_.srun, "export") == nullptr) return "";
  return to_hex(plan::changes_between(process::current_environment(), hooks_.environment()));
}

process::Environment Allocation::step_environment() const {
  process::Environment environment = plan::without_plugin(hooks_.environment());
  // From 23.11 on, srun ends with an error if this disagrees with its other settings.
  environment.erase("SLURM_TRES_PER_TASK");
  return environment;
}

uint64_t Allocation::launch(const plan::Step& step) {
  const uint64_t number = ++journal_.ledger().launches;
  process::Command srun{.arguments = plan::as_arguments(plan::srun_options(job_, step)),
                        .environment = step_environment(),
                        .descriptors = {{STDIN_FILENO, pty_ ? STDIN_FILENO : input_.descriptor()}},
                        .own_group = !pty_};
  srun.arguments.insert(srun.arguments.begin(), "srun");
  srun.arguments.insert(srun.arguments.end(), {process::sgang_program(), "agent"});
  srun.environment[protocol::variables::port] = std::to_string(contact_.port);
  srun.environment[protocol::variables::secret] = contact_.secret;
  srun.environment[protocol::variables::launch] = std::to_string(number);
  sruns_[number] = process::spawn(srun);
  return number;
}

std::map<uint64_t, process::Exit> Allocation::reap() {
  std::map<uint64_t, process::Exit> ended;
  std::erase_if(sruns_, [&](const auto& srun) {
    const auto exit = process::try_wait(srun.second);
    if (exit) ended[srun.first] = *exit;
    return exit.has_value();
  });
  return ended;
}

// On SIGTERM srun has Slurm kill its tasks.
void Allocation::end_launches() {
  for (const auto& [number, pid] : std::exchange(sruns_, {})) ::kill(pid, SIGTERM);
}

std::optional<std::vector<std::string>> Allocation::absent_nodes() {
  if (!roll_call_) roll_call_.emplace(plan::components(job_).size(), step_environment());
  auto nodes = roll_call_->absent();
  if (nodes) roll_call_.reset();
  return nodes;
}

void Allocation::tick() {
  const auto now = Clock::now();
  input_.relay();
  std::erase_if(calls_, has_answer<void>);
  if (has_answer(info_)) {
    try {
      warning_at_.reset();
      if (const auto info = info_.get(); info && info->time_left && info->time_limit) {
        const auto lead = std::min(job_.restart.grace, *info->time_limit / 4);
        warning_at_ = now + *info->time_left - lead;
        journal_.status().time_limit_ms = unix_ms() + Duration(*info->time_left).count();
        // Slurm counts in whole seconds.
        time_is_short_ = *warning_at_ <= now + 2s;
      }
      next_query_ = std::min(now + std::max<Duration>(query_interval, job_.policy.poll),
                             warning_at_.value_or(Clock::time_point::max()));
    } catch (const Error&) {
      next_query_ = now + job_.policy.poll;
    }
  }
  if (!info_.valid() && !time_is_short_ && now >= next_query_) {
    info_ = std::async(std::launch::async, slurm::query, id_);
  }
  // With slurmctld slow or down, go by what it said last.
  if (warning_at_ && now > *warning_at_ + 2s) time_is_short_ = true;

  if (!has_answer(joiner_array_)) return;
  try {
    journal_.ledger().joiner_arrays.push_back(joiner_array_.get());
  } catch (const Error& error) {
    journal_.note(fmt::format("cannot submit joining jobs: {}", error.what()));
    joiners_queued_ = 0;
    next_joiners_ = now + next_pause();
  }
}

void Allocation::seek_joiners(int missing, const std::string& partition,
                              const std::string& own_address,
                              const std::function<std::vector<std::string>()>& avoided) {
  recount_joiners();
  if (joiner_array_.valid() || joiners_waiting_.valid()) return;
  if (partition != std::exchange(joiner_partition_, partition) || missing < joiners_queued_) {
    // Only those still waiting: the ones that run hold ranks.
    for (const uint64_t array : journal_.ledger().joiner_arrays) {
      if (joiners_queued_ == 0) break;
      in_background([array] {
        slurm::run({{"scancel", "--quiet", "--state=PENDING", std::to_string(array)}});
      });
    }
    joiners_queued_ = 0;
    next_joiners_ = Clock::now();
  }
  const int count = missing - joiners_queued_;
  if (count <= 0 || own_address.empty() || Clock::now() < next_joiners_) return;

  journal_.note(fmt::format("asking Slurm for {}", counted(count, "more replica")));
  joiners_queued_ += count;
  next_joiners_ = Clock::now() + joiner_interval;
  next_recount_ = Clock::now() + next_pause();
  const bool introduced = !std::exchange(contact_.address, own_address).empty();
  plan::Options options = plan::joiner_options(job_, count, partition, avoided());
  options.push_back({"output", plan::literal_output(journal_.record().path() / "join.out")});
  options.push_back({"open-mode", "append"});
  joiner_array_ = std::async(
      std::launch::async, [options, introduced, contact = contact_, record = journal_.record(),
                           environment = hooks_.environment()] {
        if (!introduced) record.save(contact);
        const fs::path script = record.path() / "join.sbatch";
        replace_file(script, plan::joiner_script(process::sgang_program()), Durability::cached);
        return slurm::submit(plan::as_arguments(options), script, {record.path()},
                             plan::outside_any_job(environment));
      });
}

// Soon after a joining job has arrived, and then no more often than the site allows.
Duration Allocation::next_pause() {
  pause_ = std::min<Duration>(std::max<Duration>(2 * pause_, 2 * job_.restart.silence),
                              job_.policy.poll);
  return job_.policy.poll > spec::Policy{}.poll ? job_.policy.poll : pause_;
}

// A joining job can be cancelled, or fail, before it has reported.
void Allocation::recount_joiners() {
  if (has_answer(joiners_waiting_)) {
    try {
      joiners_queued_ = std::min(joiners_queued_, joiners_waiting_.get());
    } catch (const Error&) {
      return;  // Asked again at the next interval.
    }
  }
  if (joiners_queued_ == 0 || joiners_waiting_.valid() || joiner_array_.valid() ||
      Clock::now() < next_recount_) {
    return;
  }
  next_recount_ = Clock::now() + next_pause();
  joiners_waiting_ =
      std::async(std::launch::async, slurm::count_waiting, journal_.ledger().joiner_arrays);
}

void Allocation::joiner_arrived() {
  joiners_queued_ = std::max(joiners_queued_ - 1, 0);
  pause_ = {};
}

void Allocation::cancel_joiners() {
  if (joiner_array_.valid()) {
    joiner_array_.wait();
    tick();
  }
  std::vector<std::string> command{"scancel", "--quiet"};
  for (const uint64_t array : std::exchange(journal_.ledger().joiner_arrays, {})) {
    command.push_back(std::to_string(array));
  }
  joiners_queued_ = 0;
  if (command.size() > 2) in_background([command] { slurm::run({command}); });
  calls_.clear();
}

void Allocation::keep_only(std::set<std::string> nodes) {
  if (const auto batch_host = get_env("SLURMD_NODENAME")) nodes.insert(*batch_host);
  const size_t held = kept_.empty() ? number_in("SLURM_JOB_NUM_NODES") : kept_.size();
  if (nodes.empty() || nodes.size() >= held) return;
  kept_ = nodes;
  const std::string list = join({nodes.begin(), nodes.end()}, ",");
  journal_.note("giving back every node but " + list);
  in_background([id = id_, list, directory = journal_.record().path()] {
    // scontrol leaves two scripts in its working directory.
    slurm::run({.arguments = {"scontrol", "update", "JobId=" + id.text(), "NodeList=" + list},
                .directory = directory});
  });
}

void Allocation::in_background(std::function<void()> call) {
  calls_.push_back(std::async(std::launch::async, [call = std::move(call)] {
    try {
      call();
    } catch (const Error& error) {
      log_line(fmt::format("sgang: warning: {}", error.what()));
    }
  }));
}

}  // namespace sgang::supervisor
