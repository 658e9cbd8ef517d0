#include "launcher/supervisor/core/restart.h"

#include "launcher/process/exit.h"
#include "launcher/supervisor/core/budget.h"

namespace sgang::supervisor {

using Kind = Ending::Kind;
using spec::RestartPolicy;
using store::State;

// A generation that is at work goes on undisturbed, since the program might not survive its end.
void Restart::take_over() {
  agents_.roster.set_quorum({.members = static_cast<size_t>(context_.allocation.ranks)});
  if (context_.state.left_loop) agents_.roster.close();
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::done && !slot.joined && !context_.state.formed)
      ended_without_joining_ = &slot;
  }
}

// A command is told where the others are, so none starts until every agent has reported.
void Restart::admit(const Slot& slot) {
  if (context_.job.train) return agents_.start(slot);
  if (agents_.slots.counts().launching > 0) return;
  for (const Slot& each : agents_.slots) {
    if (each.phase == Phase::idle) agents_.start(each);
  }
}

Decision Restart::ready(const Slot& slot, const protocol::Ready& ready) {
  if (context_.state.left_loop && slot.joined && context_.running()) {
    // It would be dismissed, and leave undone what its script does after the loop.
    fail(slot, {.rank = slot.rank,
                .reason = fmt::format("{} was interrupted as training ended", slot.name)});
    return {};
  }
  if (!context_.job.train && !ready.cause.empty() && context_.running()) {
    // A command's first generation has broken before it got under way, most likely for another's
    // error.
    fail(slot, {.rank = slot.rank,
                .what = ready.cause,
                .reason = fmt::format("{} could not join the others: {}", slot.name, ready.cause),
                .consequence = true});
    return {};
  }
  // It asks again where a supervisor died before it had told every member of their generation.
  if (slot.joined && !agents_.roster.waiting(slot.member) && ready.cause.empty()) {
    // The others might take an Abort for a failure, and none of them can have got far.
    if (context_.running() && !context_.state.formed)
      return Decision::relaunch("the supervisor died as the ranks were connecting");
    agents_.roster.interrupt("the supervisor was replaced");
  }
  if (!slot.joined) waiting_ = &slot;
  agents_.roster.ready(slot.member, ready);
  return {};
}

Decision Restart::exited(const Slot& slot, const protocol::Exited& exit) {
  if (!context_.running()) return exited_in_a_stop(slot, exit);
  const spec::JobSpec& job = context_.job;
  // The engine is past its first generation here only on MPI. Its last checkpoint is published.
  const bool engine_ended = job.train && context_.state.formed && exit.signal == 0;
  if (engine_ended && exit.code == exit_resumable) {
    agents_.slots.edit(slot)->phase = Phase::done;
    return Decision::stop({Kind::warned, "told to stop"});
  }
  if (succeeded(exit) && (!job.train || engine_ended)) {
    if (job.restart_policy(*slot.role) == RestartPolicy::always && !slot.decides) {
      context_.status.count_restart(context_.now.unix_ms,
                                    slot.name + " exited, and its policy is always",
                                    store::Setback::Kind::replacement);
      agents_.lose_program(slot, "it has ended");
      ++agents_.slots.edit(slot)->failures;
      agents_.start_later(slot, back_off(slot.failures));
      return {};
    }
    if (!slot.joined) ended_without_joining_ = &slot;
    const auto edit = agents_.slots.edit(slot);
    edit->phase = Phase::done;
    edit->state = State::Succeeded;
    return {};
  }
  if (!job.train && slot.fatal.empty() &&
      std::ranges::count(job.restart.requeue_on_exit, exit.code) > 0) {
    // As with a failure, a success that comes with it goes first.
    if (asking_.empty())
      request_ = fmt::format("{} {}, to be requeued", slot.name,
                             process::Exit{exit.code, exit.signal}.text());
    asking_.push_back(slot.rank);
    return {};
  }
  fail(slot, program_failure(slot, exit, job.train.has_value()));
  return {};
}

// A command that was told to stop may well exit with any status, or die of the signal.
Decision Restart::exited_in_a_stop(const Slot& slot, const protocol::Exited& exit) {
  agents_.slots.edit(slot)->phase = Phase::done;
  // Those that wait for it to join would wait in vain.
  if (!context_.state.formed) agents_.roster.close();
  if (exit.signal != 0 && context_.state.ending->kind > Kind::cancelled &&
      !std::exchange(told_unsaved_, true)) {
    context_.note(fmt::format("{} {}, so it may not have saved", slot.name,
                              process::Exit{exit.code, exit.signal}.text()));
  }
  return {};
}

// The slot stays as it is until tick() has chosen whom to blame. If this supervisor dies meanwhile,
// the next hears of the exit again.
void Restart::fail(const Slot& slot, Failure failure) {
  agents_.slots.edit(slot)->state = State::Failed;
  failures_.add(std::move(failure), context_.now.time);
}

Decision Restart::failed(const Slot& slot, const Failure& failure) {
  if (context_.running()) {
    context_.state.false_start |= agents_.slots.counts().launching > 0;
    fail(slot, failure);
  } else {
    context_.note(failure.reason);
    agents_.slots.edit(slot)->state = State::Failed;
    agents_.release(slot, Phase::done);
  }
  return {};
}

void Restart::stop() {
  // Ranks that have failed are not waited for, and that failure no longer matters.
  failures_ = {};
  for (const int rank : std::exchange(asking_, {}))
    agents_.slots.edit(agents_.slots[rank])->phase = Phase::done;
  for (const Slot& slot : agents_.slots) {
    if (!slot.live()) continue;
    if (slot.state == State::Failed) {
      agents_.release(slot, Phase::done);
    } else if (slot.phase != Phase::running) {
      agents_.release(slot, Phase::vacant);
    }
  }
  if (!context_.state.signal_at) signal();
}

void Restart::signal() {
  agents_.send_to_running(
      protocol::Signal{spec::warning_signals().at(context_.job.restart.signal)});
}

Decision Restart::tick() {
  std::optional<Time>& signal_at = context_.state.signal_at;
  if (!context_.running()) {
    if (signal_at && context_.reached(*signal_at)) {
      signal_at.reset();
      signal();
    }
    return {};
  }
  // A success comes first, since a failure beside the deciding one is most likely its consequence.
  if (Decision success = check_success()) return success;
  if (!asking_.empty()) return Decision::stop({Kind::asked, request_});
  if (failures_.all().empty()) return check_rendezvous();
  const bool others_run = agents_.slots.counts().running > std::ssize(failures_.all());
  if (others_run && !context_.reached(failures_.open_until())) return {};
  return answer(failures_.blamed());
}

Decision Restart::answer(const Failure& failure) {
  const Slot& slot = agents_.slots[failure.rank];
  if (!failure.fatal.empty()) return fail_for_good(context_, slot, failure.fatal, failure.code);
  // The rank that has given up need not be the first to exit.
  for (const Slot& other : agents_.slots) {
    if (other.live() && !other.fatal.empty())
      return fail_for_good(context_, other, other.fatal, failure.code);
  }
  // From 128 on it was a signal, which says nothing about the program.
  if (context_.job.restart_policy(*slot.role) == RestartPolicy::exit_code && failure.of_program &&
      failure.code < 128) {
    return Decision::end(failure.ending());
  }
  count_failure(context_, slot.member, failure);
  if (!within_budget(context_, slot)) return Decision::end(failure.ending());
  if (failure.lost_node) return Decision::end({Kind::lost_nodes, failure.reason});
  return Decision::relaunch(failure.reason);
}

Decision Restart::check_success() const {
  const Slots& slots = agents_.slots;
  if (slots.counts().live == 0) {
    // The keys for sgang's checkpoints are a promise that every step is saved.
    if (!context_.job.stepping || !context_.state.formed) return Decision::end({Kind::succeeded});
    const auto told = std::ranges::find_if(slots, [](const Slot& s) { return !s.fatal.empty(); });
    return Decision::end(
        queue::after_steps(context_.status, told != slots.end() ? told->fatal : ""));
  }
  if (!slots.has_deciders() || slots.counts().undecided > 0) return {};
  // An agent that has lost its supervisor warns its program, and the others may stop with it.
  const auto lost_agent = [](const Failure& failure) { return !failure.of_program; };
  if (agents_.awaits_calls() || std::ranges::any_of(failures_.all(), lost_agent)) return {};
  const std::string& who = context_.job.success;
  return Decision::stop({Kind::succeeded, fmt::format("{} has succeeded",
                                                      who == "all" ? "every deciding rank" : who)});
}

Decision Restart::check_rendezvous() {
  if (waiting_ == nullptr || ended_without_joining_ == nullptr || context_.state.left_loop)
    return {};
  return Decision::end(
      {Kind::failed, fmt::format("{} waits for all the ranks to join it, and {} has ended without "
                                 "doing so; every rank must call sgang.init() or make a sgang.Run",
                                 waiting_->name, ended_without_joining_->name)});
}

}  // namespace sgang::supervisor
