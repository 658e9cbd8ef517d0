#include "launcher/supervisor/core/conclusion.h"

#include <csignal>

#include "base/text.h"
#include "launcher/supervisor/core/budget.h"

namespace sgang::supervisor {
namespace {

using Kind = Ending::Kind;
using Next = queue::Verdict::Action;
using store::State;

// slurmctld may be restarting, and the job would otherwise be left for the user to resume.
constexpr int least_tries = 3;
constexpr Duration first_retry_interval = 2s;
constexpr Duration later_retry_interval = 10s;

}  // namespace

void Conclusion::tick() {
  if (awaiting_ == Awaiting::start && !joining_jobs_.submitting()) start();
  if (awaiting_ == Awaiting::retry && context_.reached(retry_at_)) {
    context_.state.wrapup == Wrapup::judging ? ask_slurm() : carry_out();
  }
  if (awaiting_ == Awaiting::slurm && slurm_.settled()) slurm_has_answered();
}

// A supervisor that has taken over goes on from where the last one was.
void Conclusion::start() {
  const JobState& state = context_.state;
  if (state.wrapup == Wrapup::judging) {
    if (state.ending->kind > Kind::cancelled || state.ending->doubtful) return ask_slurm();
    return read_request();
  }
  if (state.wrapup == Wrapup::tearing_down) return tear_down();
  if (state.wrapup == Wrapup::recording) return record();
  taken_over_ = true;
  if (state.verdict->action == Next::resubmit) return carry_out();
  error_ = "the supervisor died";
  ask_slurm();
}

void Conclusion::ask_slurm() {
  awaiting_ = Awaiting::slurm;
  slurm_.ask();
}

void Conclusion::slurm_has_answered() {
  if (context_.state.wrapup != Wrapup::judging) return confirm_requeue();
  // Only a warning cannot be understood without Slurm's word.
  const bool needed = context_.state.ending->kind == Kind::warned || context_.state.terminated;
  if (slurm_.last_answer().answered || !needed || !retry(true)) read_request();
}

// A request that gets no answer is tried for restart.grace, unless the user is waiting for the end.
bool Conclusion::retry(bool unanswered) {
  const Time now = context_.now.time;
  if (++tries_ == 1) first_failure_ = now;
  const bool patient = unanswered && now < first_failure_ + context_.job.restart.grace &&
                       !context_.allocation.foreground && !context_.request.cancel;
  if (tries_ >= least_tries && !patient) return false;
  awaiting_ = Awaiting::retry;
  retry_at_ = now + (tries_ < least_tries ? first_retry_interval : later_retry_interval);
  context_.wake_by(retry_at_);
  return true;
}

// Only after Slurm has answered, which may take long.
void Conclusion::read_request() {
  awaiting_ = Awaiting::request;
  context_.act(action::ReadRequest{});
}

void Conclusion::on(const event::Superseded&) { superseded_ = true; }

void Conclusion::on(const event::RequestRead& read) {
  if (!read.asked_for || awaiting_ != Awaiting::request) return;
  if (context_.state.wrapup == Wrapup::judging) {
    if (!superseded_) return accept(judge());
    awaiting_ = Awaiting::nothing;
    return context_.act(action::Exit{exit_resumable});
  }
  // `sgang cancel` writes this before it tells Slurm, so one of us tells it after the requeue.
  if (read.request.cancel) context_.act(action::CancelJob{});
  if (read.request.cancel || !context_.state.slurm_running ||
      context_.state.verdict->action == Next::resubmit) {
    return finish();
  }
  ask_slurm();
}

queue::Verdict Conclusion::judge() const {
  const JobState& state = context_.state;
  const spec::JobSpec& job = context_.job;
  Ending ending = *state.ending;
  const bool may_go_on = ending.kind > Kind::cancelled;
  if (may_go_on && context_.request.cancel) return {State::Cancelled, "cancelled", 128 + SIGTERM};
  // Whatever the ranks stopped for, Slurm may since have been told to end the job.
  if (state.terminated && (may_go_on || ending.doubtful)) ending.kind = Kind::warned;
  if (ending.doubtful && state.false_start && !context_.request.cancel &&
      !slurm_.last_answer().answered) {
    return {State::Suspended,
            fmt::format("{}, and Slurm does not answer\n`sgang resume {}` continues it",
                        ending.reason, job.name),
            exit_resumable};
  }

  queue::Verdict verdict = queue::judge(
      ending, job, context_.status,
      {.can_requeue = !context_.allocation.foreground && job.slurm_option("no-requeue") == nullptr,
       .must_move = !state.kept_nodes.empty() || !state.lost_nodes.empty() || job.heterogeneous(),
       .false_start = state.false_start,
       .slurm_restarts = context_.allocation.slurm_restarts,
       .slurm = may_go_on || ending.doubtful ? slurm_.last_answer().job : std::nullopt,
       .grace_began_ms = state.grace_began_ms});
  if (context_.request.cancel && !store::has_ended(verdict.state))
    return {State::Cancelled, "cancelled", 128 + SIGTERM};
  if (context_.request.suspend && verdict.state == State::Restarting &&
      verdict.action != Next::none) {
    return {State::Suspended, "suspended", exit_resumable,
            verdict.action == Next::requeue ? Next::hold : Next::none};
  }
  return verdict;
}

void Conclusion::accept(queue::Verdict verdict) {
  JobState& state = context_.state;
  const std::optional<slurm::JobInfo>& job = slurm_.last_answer().job;
  state.slurm_running = !job || job->running();
  if (!store::has_ended(verdict.state) && (slurm_.preempting() || state.ending->doubtful))
    forgive_doubtful_failures(context_);
  if (verdict.needs_progress)
    context_.ledger().step_at_requeue = context_.status.saved_step.value_or(0);
  if (verdict.counts_toward_cap) ++context_.ledger().capped_requeues;
  const int failures = context_.ledger().failures;
  const int most = context_.job.restart.max;
  if (verdict.state == State::Failed && failures > std::max(most, 1))
    context_.note(
        fmt::format("giving up after {} failures in a row; restart.max is {}", failures, most));
  if (verdict.state == State::Succeeded && context_.job.stepping && !state.formed &&
      !kept_state()) {
    context_.note(
        "the program made no sgang.Run and had no loop to rescue, so the job's keys for those have "
        "had no effect");
  }
  state.verdict = std::move(verdict);
  tries_ = 0;
  context_.act(action::ForgetContact{});
  tear_down();
}

// A loop that is restored as finished does not begin.
bool Conclusion::kept_state() const {
  return context_.state.stores_sent || context_.status.ledger.highest_loop;
}

void Conclusion::tear_down() {
  JobState& state = context_.state;
  state.wrapup = Wrapup::tearing_down;
  awaiting_ = Awaiting::teardown;
  context_.status_changed = true;
  context_.act(
      action::TearDown{state.verdict->state, state.verdict->exit_code, state.formed, kept_state()});
}

void Conclusion::on(const event::TornDown& torn_down) {
  queue::Verdict& verdict = *context_.state.verdict;
  if (torn_down.has_checkpoints) context_.ledger().had_checkpoints = *torn_down.has_checkpoints;
  if (torn_down.removed_checkpoints) context_.status.saved_step.reset();
  for (const HookFailure& failure : torn_down.failures) {
    if (verdict.state == State::Succeeded) {
      verdict = {State::Failed, failure.reason, failure.exit_code};
    } else {
      context_.note(failure.reason);
    }
  }
  record();
}

void Conclusion::record() {
  const queue::Verdict& verdict = *context_.state.verdict;
  const bool goes_on = verdict.state == State::Restarting;
  context_.state.wrapup = Wrapup::recording;
  context_.status.settle(verdict.state, verdict.reason,
                         goes_on ? std::nullopt : std::optional(verdict.exit_code));
  const std::string word = goes_on ? "requeued" : lower(store::name_of(verdict.state));
  const bool says_more = !verdict.reason.empty() && verdict.reason != word;
  context_.note(says_more ? word + ": " + verdict.reason : word);
  awaiting_ = Awaiting::flush;
  flush_ = true;
}

void Conclusion::on(const event::Flushed& flushed) {
  if (awaiting_ != Awaiting::flush) return;
  recorded_ = flushed.written;
  context_.state.verdict->action == Next::none ? finish() : carry_out();
}

void Conclusion::carry_out() {
  JobState& state = context_.state;
  if (superseded_ && state.verdict->action != Next::resubmit) return finish();
  state.wrapup = Wrapup::continuing;
  awaiting_ = Awaiting::answer;
  if (state.verdict->action == Next::resubmit) {
    context_.act(action::Move{std::exchange(taken_over_, false)});
  } else {
    // Otherwise it would bring back a job that has been cancelled since we asked.
    context_.act(action::Requeue{.hold = state.verdict->action == Next::hold,
                                 .only_if_running = state.slurm_running});
  }
}

void Conclusion::on(const event::Continued& continued) {
  if (continued.error.empty()) {
    error_.reset();
    return read_request();
  }
  error_ = continued.error;
  // A requeue that has timed out may have taken effect all the same.
  if (context_.state.verdict->action != Next::resubmit) return ask_slurm();
  if (!retry(slurm::is_no_answer(continued.error))) give_up(continued.error);
}

// Slurm passes over a job that has ended in the meantime, and does not say so.
void Conclusion::confirm_requeue() {
  JobState& state = context_.state;
  const std::optional<slurm::JobInfo>& job = slurm_.last_answer().job;
  if (job && job->restarts > context_.allocation.slurm_restarts) {
    return std::exchange(error_, std::nullopt) ? read_request() : finish();
  }
  if (!job || job->running() || !state.slurm_running) {
    const bool confirmed = !error_ && slurm_.last_answer().answered;
    if (confirmed || !retry(slurm::is_no_answer(error_.value_or(""))))
      error_ ? give_up(*error_) : finish();
    return;
  }
  const queue::Verdict planned = *state.verdict;
  if (planned.counts_toward_cap) --context_.ledger().capped_requeues;
  if (planned.needs_progress) context_.ledger().step_at_requeue.reset();
  const queue::Verdict revised = judge();
  const bool stays_held = planned.action == Next::hold && revised.state != State::Cancelled;
  accept(stays_held ? planned : revised);
}

void Conclusion::give_up(const std::string& error) {
  queue::Verdict& verdict = *context_.state.verdict;
  context_.ledger().stranded = verdict.action == Next::resubmit;
  verdict = {State::Suspended,
             fmt::format("{}, and cannot be requeued: {}\n`sgang resume {}` continues it",
                         verdict.reason, error, context_.job.name),
             exit_resumable};
  record();
}

void Conclusion::finish() {
  const queue::Verdict& verdict = *context_.state.verdict;
  // The request stays where it is all that shows the job as suspended, or where Slurm may start the
  // job again, for the next supervisor to obey. A preemption can requeue any job that is not held.
  const std::optional<slurm::JobInfo>& job = slurm_.last_answer().job;
  const bool stays_at_rest =
      store::has_ended(verdict.state) || (job && verdict.action == Next::hold && job->held());
  if (context_.request.suspend && verdict.state != State::Restarting && recorded_ && stays_at_rest)
    context_.act(action::ClearSuspendRequest{});
  awaiting_ = Awaiting::nothing;
  context_.act(action::Exit{verdict.exit_code});
}

}  // namespace sgang::supervisor
