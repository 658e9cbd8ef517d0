#include "launcher/supervisor/core/rescue.h"

#include "launcher/supervisor/core/budget.h"

namespace sgang::supervisor {

void Rescue::take_over() {
  restart_->take_over();
  if (context_.state.halting) agents_.send_to_running(protocol::Halt{});
}

Decision Rescue::ready(const Slot& slot, const protocol::Ready& ready) {
  return context_.state.halting ? Decision{} : restart_->ready(slot, ready);
}

void Rescue::make_idle(const Slot& slot, store::State state) {
  const auto edit = agents_.slots.edit(slot);
  edit->phase = Phase::idle;
  edit->state = state;
}

// In a stop a program dies of the signal once it has handed over its state.
Decision Rescue::exited(const Slot& slot, const protocol::Exited& exit) {
  if (!context_.running()) {
    make_idle(slot, slot.state);
  } else if (context_.state.halting) {
    make_idle(slot, store::State::Restarting);
  } else if (succeeded(exit)) {
    make_idle(slot, store::State::Succeeded);
  } else {
    exited_.push_back(slot.rank);
    return restart_->exited(slot, exit);
  }
  return {};
}

Decision Rescue::failed(const Slot& slot, const Failure& failure) {
  if (slot.state == store::State::Succeeded) {
    // Its work is done, so this matters only if another rank fails.
    agents_.release(slot, Phase::done);
    return {};
  }
  if (failure.of_program) exited_.push_back(slot.rank);
  return restart_->failed(slot, failure);
}

void Rescue::stop() {
  for (const int rank : std::exchange(exited_, {}))
    make_idle(agents_.slots[rank], agents_.slots[rank].state);
  for (const Failure& failure : restart_->take_unanswered()) {
    if (!failure.of_program) agents_.release(agents_.slots[failure.rank], Phase::done);
  }
  if (context_.state.halting) return;
  agents_.send_to_running(
      protocol::Signal{spec::warning_signals().at(context_.job.restart.signal)});
}

Decision Rescue::tick() {
  if (!context_.running()) return {};
  const bool halting = context_.state.halting;
  if (!halting && agents_.slots.counts().running == 0)
    return Decision::end({Ending::Kind::succeeded});
  Decision decision = restart_->tick();
  if (decision.kind == Decision::Kind::relaunch && !halting) decision = answer(std::move(decision));
  if (decision || !context_.state.halting) return decision;
  return watch_halt();
}

Decision Rescue::answer(Decision relaunch) {
  const FirstFailure& failures = restart_->failures();
  if (!count_script_error(context_, failures.blamed())) {
    context_.note(fmt::format("giving up after {} errors of the script; restart.max is {}",
                              context_.state.script_errors, context_.job.restart.max));
    return Decision::end(failures.blamed().ending());
  }
  if (!std::ranges::all_of(failures.all(), &Failure::of_program) || !has_every_agent())
    return relaunch;
  halt(std::move(relaunch.ending.reason));
  return {};
}

// One that has yet to call a new supervisor counts, since its absence would become a failure.
bool Rescue::has_every_agent() const {
  return agents_.slots.counts().live == context_.allocation.ranks;
}

void Rescue::halt(std::string reason) {
  JobState& state = context_.state;
  const spec::Restart& restart = context_.job.restart;
  const int failures = context_.ledger().failures;
  const Duration delay = failures > 1 ? back_off(failures) : 0ms;
  context_.status.reason = std::move(reason);
  context_.note(fmt::format("{}\nrescuing the state and restarting every rank{}",
                            context_.status.reason,
                            delay > 0ms ? fmt::format(" in {:g} s", to_seconds(delay)) : ""));
  state.halting = true;
  state.deadline = context_.now.time + restart.grace + restart.silence;
  state.relaunch_at = context_.now.time + delay;

  restart_.emplace(context_, agents_);
  for (const int rank : std::exchange(exited_, {}))
    agents_.slots.edit(agents_.slots[rank])->phase = Phase::idle;
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::idle) make_idle(slot, store::State::Restarting);
  }
  agents_.send_to_running(protocol::Halt{});
}

Decision Rescue::watch_halt() {
  if (agents_.slots.counts().running == 0) {
    if (!agents_.awaits_calls() && context_.reached(context_.state.relaunch_at)) start_again();
    return {};
  }
  if (!context_.reached(context_.state.deadline)) return {};
  const Slot& late = *std::ranges::find(agents_.slots, Phase::running, &Slot::phase);
  return Decision::relaunch(
      fmt::format("{}\n{} has not ended in time for a rescue", context_.status.reason, late.name));
}

void Rescue::start_again() {
  context_.status.count_restart(context_.now.unix_ms, context_.status.reason,
                                store::Setback::Kind::rescue);
  context_.state.forget_programs();
  agents_.start_all_again();
}

}  // namespace sgang::supervisor
