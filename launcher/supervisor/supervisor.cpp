#include "launcher/supervisor/supervisor.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>

#include "base/outage.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/host/buckets.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"
#include "launcher/process/signals.h"
#include "launcher/provenance/continuation.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/move.h"
#include "launcher/supervisor/gang.h"
#include "launcher/supervisor/tensorboard.h"

namespace sgang::supervisor {
namespace {

using queue::Circumstances;
using queue::Verdict;
using Action = Verdict::Action;
using Kind = Ending::Kind;
using store::State;

constexpr Duration tick_interval = 50ms;

// So that it reaches no command but srun, which is handed it.
std::string take_secret() {
  std::string secret = get_env(protocol::variables::secret).value_or("");
  if (secret.empty()) throw InputError("`sgang supervise` is started by `sgang submit` and `run`");
  ::unsetenv(protocol::variables::secret);
  ::fcntl(listener_fd, F_SETFD, FD_CLOEXEC);
  return secret;
}

std::string node_list() {
  std::vector<std::string> lists;
  while (const auto list =
             get_env(fmt::format("SLURM_JOB_NODELIST_HET_GROUP_{}", lists.size()).c_str())) {
    lists.push_back(*list);
  }
  return lists.empty() ? get_env("SLURM_JOB_NODELIST").value_or("its nodes") : join(lists, " and ");
}

std::optional<slurm::JobInfo> try_query(slurm::JobId job) {
  try {
    return slurm::query(job);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Everything that comes from outside the gang: signals, the user's requests, the clock, and in the
// end what becomes of the job.
class Supervisor {
 public:
  Supervisor(const store::Record& record, slurm::JobId id)
      : submission_(outlast_outage([&] { return record.submission(); })),
        job_(submission_.job),
        foreground_(outlast_outage([&] { return record.origin(); }).foreground),
        server_(Fd(listener_fd), take_secret()),
        journal_(record, id.number, echo()),
        hooks_(job_, journal_, echo()),
        allocation_(job_, journal_, hooks_, {.port = server_.port(), .secret = server_.secret()},
                    foreground_),
        gang_(submission_, journal_, server_, allocation_, echo()) {
    allow_connections(job_.ranks());
  }

  int run(bool take_over) {
    Ending ending;
    try {
      const bool adopts = take_over && journal_.ledger().launches > 0;
      adopts ? journal_.note("the supervisor died, and another has taken over") : begin();
      prepare(adopts);
      if (!gang_.ending()) adopts ? gang_.adopt() : gang_.launch();
      std::optional<TensorBoard> board;
      if (job_.tensorboard && !gang_.ending()) board.emplace(job_, journal_, hooks_.environment());
      while (!gang_.over()) {
        turn();
        if (board && !gang_.ending()) board->check();
      }
      ending = gang_.ending().value_or(ending);
    } catch (const Error& error) {
      ending = {Kind::failed, error.what()};
    }
    return conclude(ending);
  }

 private:
  bool echo() const {
    return foreground_ || job_.slurm_option("output") != nullptr ||
           spec::find_option(job_.srun, "output") != nullptr ||
           spec::find_option(job_.srun, "error") != nullptr;
  }

  void fix_checkpoint_directory(bool adopts) {
    std::string& directory = journal_.ledger().checkpoint_dir;
    const bool used = journal_.ledger().launches > 0 || submission_.continues;
    if (directory.empty()) {
      // The job's own `env` may need variables that only a task has.
      directory = plan::resolve_path(job_, job_.checkpoint.dir,
                                     plan::job_environment(job_, hooks_.environment()));
    }
    submission_.job.checkpoint.dir = spec::escape_variables(directory);
    std::string& real = journal_.ledger().real_checkpoint_dir.emplace();
    real = real_checkpoint_directory();
    // Running ranks have it, and would not wait for a supervisor that waits for it.
    if (real.empty() || adopts) return;
    // Unless it is a bucket's copy, which comes later, it holds what the job is to resume from.
    if (used && !host::has_buckets(job_)) await_directory(real);
    outlast_outage([&] { make_directories(real); });
  }

  // It may lie in a volume.
  fs::path real_checkpoint_directory() {
    return host::host_path(job_, job_.roles.front(), journal_.ledger().checkpoint_dir,
                           plan::job_environment(job_, hooks_.environment()));
  }

  void prepare(bool adopts) {
    try {
      fix_checkpoint_directory(adopts);
    } catch (const InputError&) {
      // It may need a variable that `setup` exports.
      if (!job_.has_setup()) throw;
    }
    const auto go_on = [this] {
      listen(signals_.wait(static_cast<int>(tick_interval.count())));
      return !gang_.ending();
    };
    auto failure = hooks_.set_up(go_on);
    if (!failure && !gang_.ending()) failure = hooks_.stage_in(go_on);
    if (gang_.ending()) return;
    if (failure) return gang_.end({Kind::failed, failure->reason, failure->exit_code});
    fix_checkpoint_directory(adopts);
    try {
      outlast_outage([&] { take_up_checkpoints(adopts); });
    } catch (const InputError& error) {
      gang_.end({Kind::failed, error.what(), exit_bad_input});
    }
  }

  // It was checked at submission too, but the directory may have been out of sight, or changed
  // since.
  void take_up_checkpoints(bool adopts) {
    const fs::path directory = real_checkpoint_directory();
    if (directory.empty()) return;
    const store::Record& record = journal_.record();
    store::Owner owner = record.owner();
    if (owner.cluster.empty()) {
      owner.cluster = store::this_cluster();
      record.save(owner);
    }
    continuation_.emplace(submission_, owner, directory, [this, directory] {
      return provenance::request_of(job_, plan::job_environment(job_, hooks_.environment()),
                                    journal_.record().environment(), directory);
    });
    if (adopts) return;
    store::Ledger& ledger = journal_.ledger();
    if (submission_.fresh && !ledger.moved_aside && !continuation_->has_begun()) {
      const auto aside = continuation_->move_aside();
      journal_.note(aside ? "moved the old checkpoints to " + aside->native()
                          : "--fresh found no checkpoints in " + directory.native());
      ledger.moved_aside = true;
      journal_.flush();
    }
    for (const std::string& line : continuation_->begin(ledger.launches > 0)) journal_.note(line);
  }

  std::optional<Hooks::Failure> leave_checkpoints(bool succeeded) {
    try {
      if (continuation_)
        outlast_outage([&] { continuation_->end(succeeded, journal_.ledger().formed); },
                       succeeded ? longest_outage() : 0s);
    } catch (const InputError& error) {
      return Hooks::Failure{error.what(), exit_bad_input};
    } catch (const std::exception& error) {
      // The result stands all the same.
      journal_.note(fmt::format("cannot note what made the checkpoints: {}", error.what()));
    }
    return std::nullopt;
  }

  void begin() {
    store::Status& status = journal_.status();
    const bool again = status.ledger.launches > 0;
    const bool explained = status.ledger.decision || status.state == State::Restarting;
    if (again) {
      status.count_restart(unix_ms(), explained && !status.reason.empty()
                                          ? status.reason
                                          : "Slurm requeued it before it could say why");
    }
    if (std::ranges::count(status.slurm_jobs, allocation_.id().number) == 0) {
      status.slurm_jobs.push_back(allocation_.id().number);
    }
    status.state = again ? State::Restarting : State::Pending;
    status.reason.clear();
    status.exit_code.reset();
    status.time_limit_ms.reset();
    status.ledger.stranded = false;
    status.ledger.decision.reset();
    journal_.note(fmt::format("{} in Slurm job {} on {}", again ? "started again" : "started",
                              allocation_.id().text(), node_list()));
    // The last allocation may have been killed before it could cancel them.
    allocation_.cancel_joiners();
    if (status.ledger.first_started_ms == 0) status.ledger.first_started_ms = unix_ms();
  }

  void listen(const std::vector<process::Signals::Received>& signals) {
    for (const auto& signal : signals) receive(signal.number);
    const store::Request request = journal_.request();
    if (request.cancel) gang_.stop({Kind::cancelled, "cancelled", 128 + SIGTERM});
    if (request.suspend) gang_.stop({Kind::suspended, "suspended"});
    allocation_.tick();
    // A command that will not be requeued may use its time to the last.
    if (allocation_.time_is_short() && (job_.takes_steps() || job_.restart.requeue > 0)) {
      gang_.stop({Kind::time_limit, "reached its time limit"});
    }
    if (job_.deadline &&
        unix_ms() - journal_.ledger().first_started_ms > Duration(*job_.deadline).count()) {
      gang_.stop({Kind::failed, "passed its deadline of " + spec::format_duration(*job_.deadline)});
    }
  }

  void turn() {
    gang_.handle(server_.wait(tick_interval, signals_.interest()));
    listen(signals_.take());
    gang_.tick();

    const auto& ending = gang_.ending();
    if (ending && ending->kind == Kind::warned && !terminated_ && !at_warning_.valid()) {
      at_warning_ = std::async(std::launch::async, try_query, allocation_.id());
    }
  }

  void receive(int signal) {
    terminated_ |= signal == SIGTERM;
    if (signal == SIGTERM || signal == SIGUSR1) gang_.stop({Kind::warned, "told to stop"});
    if (signal != SIGINT && signal != SIGHUP) return;
    const Ending interrupted{Kind::cancelled, "interrupted", 128 + signal};
    if (signal == SIGINT && std::exchange(interrupted_, true)) return gang_.end(interrupted);
    gang_.stop(interrupted);
  }

  Circumstances circumstances(const Ending& ending) {
    Circumstances found{
        .can_requeue = !foreground_ && job_.slurm_option("no-requeue") == nullptr,
        .must_move = allocation_.shrunk() || job_.heterogeneous(),
        .false_start = gang_.false_start(),
        .slurm_restarts = plan::place_from_slurm(process::current_environment()).restarts};
    if (ending.kind <= Kind::cancelled) return found;
    // In a preemption's grace time only the tasks are signalled. We are when it runs out.
    if (at_warning_.valid()) found.hear(at_warning_.get());
    found.hear(try_query(allocation_.id()));
    return found;
  }

  int conclude(Ending ending) {
    allocation_.cancel_joiners();
    if (journal_.replaced()) return exit_resumable;
    journal_.record().forget_contact();
    if (ending.kind > Kind::cancelled) {
      for (const auto& signal : signals_.take()) receive(signal.number);
      // Whatever we were stopping for, Slurm may since have been told to end the job.
      if (terminated_) ending = {Kind::warned, ending.reason};
    }
    Circumstances found = circumstances(ending);
    // Only now, since slurmctld may have taken long.
    const store::Request request = journal_.record().request().value_or(journal_.request());
    if (ending.kind > Kind::cancelled && request.cancel) {
      ending = {Kind::cancelled, "cancelled", 128 + SIGTERM};
      found.slurm.reset();
    }

    const store::Status before = journal_.status();
    const bool running = !found.slurm || found.slurm->running();
    const Verdict planned = judge(ending, job_, before, found);
    // Until Slurm holds the job, the request is what keeps its name from another submission.
    const bool holds = planned.action == Action::hold;
    if (request.suspend && !holds) clear_suspend_request();
    const Verdict verdict = enact(planned, running);
    if (request.suspend && holds) clear_suspend_request();
    if (!running || (verdict.action != Action::requeue && verdict.action != Action::hold)) {
      return verdict.exit_code;
    }
    // Slurm passes over a job that has ended in the meantime, and does not say so.
    found.hear(try_query(allocation_.id()));
    if (!found.slurm || found.slurm->running() || found.slurm->restarts > found.slurm_restarts) {
      return verdict.exit_code;
    }
    journal_.ledger() = before.ledger;
    const Verdict revised = judge(ending, job_, before, found);
    const bool stays_held = verdict.action == Action::hold && revised.state != State::Cancelled;
    return enact(stays_held ? verdict : revised, false).exit_code;
  }

  void clear_suspend_request() {
    store::Request request = journal_.record().request().value_or(journal_.request());
    request.suspend = false;
    outlast_outage([&] { journal_.record().save(request); });
  }

  // Returns what came of it.
  Verdict enact(Verdict verdict, bool only_if_running) {
    store::Status& status = journal_.status();
    if (store::has_ended(verdict.state)) tear_down(verdict);
    if (verdict.state == State::Suspended) leave_checkpoints(false);
    if (verdict.state == State::Restarting) {
      status.ledger.step_at_requeue = status.saved_step.value_or(0);
      if (verdict.counts_toward_cap) ++status.ledger.capped_requeues;
    }
    settle(verdict);
    try {
      carry_out(verdict.action, only_if_running);
    } catch (const Error& error) {
      status.ledger.stranded = verdict.action == Action::resubmit;
      verdict = {State::Suspended,
                 fmt::format("{}, and cannot be requeued: {}\n`sgang resume {}` continues it",
                             verdict.reason, error.what(), job_.name),
                 exit_resumable};
      settle(verdict);
    }
    return verdict;
  }

  void tear_down(Verdict& verdict) {
    // So that a successor would not run the job again.
    if (!job_.teardown.empty()) journal_.flush();
    const auto go_on = [this] {
      return std::ranges::none_of(signals_.wait(static_cast<int>(tick_interval.count())),
                                  [](const auto& signal) { return signal.number == SIGINT; });
    };
    const auto account_for = [&](const std::optional<Hooks::Failure>& failure) {
      if (!failure) return;
      if (verdict.state != State::Succeeded) return journal_.note(failure->reason);
      verdict = {State::Failed, failure->reason, failure->exit_code};
    };
    account_for(hooks_.tear_down(verdict.state, verdict.exit_code, go_on));
    account_for(leave_checkpoints(verdict.state == State::Succeeded));
    account_for(hooks_.stage_out(go_on));
  }

  void settle(const Verdict& verdict) {
    const bool goes_on = verdict.state == State::Restarting;
    journal_.status().settle(verdict.state, verdict.reason,
                             goes_on ? std::nullopt : std::optional(verdict.exit_code));
    const std::string word = goes_on ? "requeued" : lower(store::name_of(verdict.state));
    const bool says_more = !verdict.reason.empty() && verdict.reason != word;
    journal_.note(says_more ? word + ": " + verdict.reason : word);
    journal_.flush();
  }

  void carry_out(Action action, bool only_if_running) {
    if (action == Action::none) return;
    const store::Record& record = journal_.record();
    if (action == Action::resubmit) {
      queue::RecordAccess access(record);
      queue::move_job(access, allocation_.id(), journal_.ledger());
    } else {
      std::vector<std::string> arguments{action == Action::hold ? "requeuehold" : "requeue"};
      // Otherwise it would bring back a job that has been cancelled since we asked.
      if (only_if_running) arguments.emplace_back("Incomplete");
      arguments.push_back(allocation_.id().text());
      slurm::control(std::move(arguments));
    }
    // `sgang cancel` writes this before it tells Slurm, so one of us tells it after the requeue.
    if (!record.request().value_or(store::Request{}).cancel) return;
    if (const auto job = queue::batch_job(record.origin())) slurm::cancel(*job);
  }

  process::Signals signals_{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1};
  spec::Submission submission_;
  const spec::JobSpec& job_;
  bool foreground_;
  Server server_;
  Journal journal_;
  Hooks hooks_;
  Allocation allocation_;
  Gang gang_;
  std::optional<provenance::Continuation> continuation_;

  bool interrupted_ = false;
  bool terminated_ = false;
  std::future<std::optional<slurm::JobInfo>> at_warning_;
};

}  // namespace

int supervise(const store::Record& record, bool take_over) {
  const auto id = slurm::current_job();
  if (!id) throw InputError("a supervisor runs inside a Slurm allocation");
  // Slurm may have been told to pass on no variables.
  ::setenv("SGANG_HOME", record.path().parent_path().parent_path().parent_path().c_str(), 0);
  return Supervisor(record, *id).run(take_over);
}

}  // namespace sgang::supervisor
