#include "launcher/supervisor/core/core.h"

#include <csignal>

#include "base/text.h"
#include "launcher/supervisor/core/budget.h"

namespace sgang::supervisor {

using Kind = Ending::Kind;
using store::State;

Core::Core(const spec::JobSpec& job, Allocation allocation, Recorded recorded,
           const std::optional<Snapshot>& snapshot, Now now)
    : context_{.job = job,
               .allocation = std::move(allocation),
               .status = snapshot ? merge_status(std::move(recorded.status), snapshot->status)
                                  : std::move(recorded.status),
               .request = std::move(recorded.request),
               .now = now,
               .wake_at = now.time},
      progress_(context_, std::move(recorded.history)) {
  ++context_.ledger().supervisors;
  if (snapshot) {
    take_over(*snapshot);
  } else if (store::has_ended(context_.status.state)) {
    // Slurm may requeue a job in its last moments.
    idle_ = true;
    context_.act(action::Exit{context_.status.exit_code.value_or(0),
                              job.name + " has ended already; submit it again to run it anew"});
  } else {
    begin();
  }
}

void Core::begin() {
  store::Status& status = context_.status;
  store::Ledger& ledger = status.ledger;
  const slurm::JobId id = context_.allocation.id;
  const bool again = ledger.launches > 0;
  if (again) {
    const bool explained =
        (ledger.decision || status.state == State::Restarting) && !status.reason.empty();
    status.count_restart(context_.now.unix_ms,
                         explained ? status.reason : "Slurm requeued it before it could say why");
  }
  if (std::ranges::count(status.slurm_jobs, id.number) == 0) status.slurm_jobs.push_back(id.number);
  status.state = again ? State::Restarting : State::Pending;
  status.reason.clear();
  status.exit_code.reset();
  status.time_limit_ms.reset();
  ledger.stranded = false;
  ledger.decision.reset();
  if (ledger.first_started_ms == 0) ledger.first_started_ms = context_.now.unix_ms;
  context_.note(fmt::format("{} in Slurm job {} on {}", again ? "started again" : "started",
                            id.text(), context_.allocation.node_list));
  // The last allocation may have been killed before it could cancel them.
  joining_jobs_.cancel_all();
  described_ = agents_.slots.version();
}

void Core::take_over(const Snapshot& snapshot) {
  context_.state = snapshot.state;
  context_.note("the supervisor died, and another has taken over");
  gang_.take_over(snapshot.slots);
}

void Core::handle(const Event& event, Now now) {
  if (idle_) return;
  context_.now = now;
  std::visit(
      [this](const auto& each) {
        if constexpr (requires { this->on(each); }) {
          this->on(each);
        } else if constexpr (requires { gang_.on(each); }) {
          gang_.on(each);
        } else {
          conclusion_.on(each);
        }
      },
      event);
}

SnapshotChanges Core::take_changes() {
  SnapshotChanges changes;
  if (idle_) return changes;
  changes.slots = agents_.slots.take_changes();
  changes_.add_changes(context_.state, context_.status, changes);
  return changes;
}

void Core::take_actions(std::vector<Action>& actions) {
  actions.clear();
  actions.swap(context_.actions);
}

void Core::on(const event::Signalled& signalled) {
  const int signal = signalled.number;
  JobState& state = context_.state;
  state.terminated |= signal == SIGTERM;
  if (state.verdict) {
    if (signal == SIGINT) context_.act(action::InterruptHook{});
  } else if (signal == SIGTERM || signal == SIGUSR1) {
    gang_.stop({Kind::warned, "told to stop"});
  } else if (signal == SIGINT && std::exchange(state.interrupted, true)) {
    gang_.end({Kind::cancelled, "interrupted", 128 + signal});
  } else if (signal == SIGINT || signal == SIGHUP) {
    gang_.stop({Kind::cancelled, "interrupted", 128 + signal});
  }
}

void Core::on(const event::RequestRead& read) {
  context_.request = read.request;
  conclusion_.on(read);
}

void Core::on(const event::Superseded& superseded) {
  conclusion_.on(superseded);
  if (context_.state.stage != Stage::over) gang_.end({Kind::cancelled, "given up for dead"});
}

void Core::on(const event::HookNews& news) {
  if (news.note) context_.note(*news.note);
  if (news.running)
    context_.status.reason = news.running->empty() ? "" : "running " + *news.running;
  context_.status_changed = true;
}

void Core::on(const event::CheckpointsFound& found) {
  context_.ledger().checkpoint_dir = found.directory;
  context_.ledger().real_checkpoint_dir = found.real_directory;
}

void Core::on(const event::Prepared& prepared) {
  JobState& state = context_.state;
  stop_if_due();
  if (prepared.failure && !state.ending)
    state.ending = {Kind::failed, prepared.failure->reason, prepared.failure->exit_code};
  state.mpi = prepared.mpi;
  if (state.ending) {
    state.stage = Stage::over;
  } else {
    gang_.launch();
  }
}

void Core::on(const event::JobQueried& answer) {
  slurm_.on(answer);
  // A launch fails while slurmctld is down, and once Slurm is preempting the job. It signals only
  // the tasks then, and between two launches there are none.
  if (asked_about_launch_ && context_.state.stage != Stage::over) {
    if (!answer.answered || slurm_.preempting()) forgive_doubtful_failures(context_);
    if (slurm_.preempting()) gang_.stop({Kind::warned, "preempted"});
  }
  if (slurm_.settled()) asked_about_launch_ = false;
}

void Core::stop_if_due() {
  const spec::JobSpec& job = context_.job;
  const std::optional<Ending>& ending = context_.state.ending;
  if (context_.request.cancel && (!ending || ending->kind > Kind::cancelled))
    gang_.stop({Kind::cancelled, "cancelled", 128 + SIGTERM});
  if (ending && ending->kind != Kind::restart) return;
  if (context_.request.suspend) {
    gang_.stop({Kind::suspended, "suspended"});
  } else if (job.deadline && context_.reached_unix(context_.ledger().first_started_ms +
                                                   Duration(*job.deadline).count())) {
    gang_.stop({Kind::failed, "passed its deadline of " + spec::format_duration(*job.deadline)});
  } else if (slurm_.time_is_short() && (context_.saves_steps() || job.restart.requeue > 0)) {
    // A command that will not be requeued may use its time to the last.
    gang_.stop({Kind::time_limit, "reached its time limit"});
  }
}

void Core::prepare() {
  const bool wanted = !context_.state.ending;
  if (preparation_ == Preparation::not_begun && wanted) {
    preparation_ = Preparation::running;
    context_.act(action::Prepare{.again = context_.ledger().launches > 0});
  } else if (preparation_ == Preparation::not_begun) {
    context_.state.stage = Stage::over;
  } else if (preparation_ == Preparation::running && !wanted) {
    preparation_ = Preparation::interrupted;
    context_.act(action::InterruptHook{});
  }
}

void Core::on(const event::Tick&) {
  JobState& state = context_.state;
  context_.wake_at = Time::max();
  slurm_.tick();
  if (state.stage != Stage::over) stop_if_due();
  if (state.stage == Stage::preparing) prepare();
  gang_.tick();

  if (gang_.take_failed_launch()) {
    asked_about_launch_ = true;
    slurm_.ask();
  }
  // Only while a preemption's grace time lasts does Slurm show when it began.
  const bool warned = state.ending && state.ending->kind == Kind::warned && !state.terminated;
  if (warned && state.stage != Stage::over && !std::exchange(asked_why_, true)) slurm_.ask();
  if (state.stage == Stage::over) conclusion_.tick();
  slurm_.tick();

  if (conclusion_.take_flush()) return publish(true);
  if (state.stage == Stage::over && !conclusion_.keeps_heartbeat()) return;
  // A large job's status is long, and is written less often.
  const auto least_gap = std::chrono::microseconds(250 * agents_.slots.size());
  const auto gap = context_.status_changed
                       ? least_gap
                       : std::max<Clock::duration>(least_gap, context_.job.restart.beat_interval());
  if (published_ && !context_.reached(*published_ + gap)) return;
  publish(false);
  context_.wake_by(*published_ + context_.job.restart.beat_interval());
}

void Core::describe_ranks() {
  if (std::exchange(described_, agents_.slots.version()) == agents_.slots.version()) return;
  std::vector<store::RankStatus>& ranks = context_.status.ranks;
  ranks.clear();
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::vacant) continue;
    ranks.push_back(
        {slot.role->name, slot.index, slot.endpoint.node, slot.pid, slot.state, slot.transport});
  }
}

void Core::publish(bool flush) {
  store::Status& status = context_.status;
  const JobState& state = context_.state;
  describe_ranks();
  if (const std::optional<Ending>& ending = state.ending) {
    status.ledger.decision = {static_cast<int>(ending->kind), ending->reason, ending->exit_code};
    // describe_ranks() has replaced the ranks, whose states must follow the job's.
    if (flush) status.settle(status.state, status.reason, status.exit_code);
  } else if (state.stage == Stage::draining || state.halting) {
    status.state = State::Restarting;
  } else if (context_.running() && (state.formed || agents_.slots.counts().without_pid == 0)) {
    status.state = State::Running;
    status.reason.clear();
  }
  status.heartbeat_ms = context_.now.unix_ms;
  progress_.update();
  context_.act(action::Publish{flush});
  published_ = context_.now.time;
  context_.status_changed = false;
}

}  // namespace sgang::supervisor
