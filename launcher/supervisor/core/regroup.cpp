#include "launcher/supervisor/core/regroup.h"

#include "launcher/supervisor/core/budget.h"

namespace sgang::supervisor {

using store::State;

Regroup::Regroup(Context& context, Agents& agents, Sizing& sizing)
    : context_(context), agents_(agents), sizing_(sizing) {
  update_quorum();
}

// The last supervisor may have died before all had its last Abort, or its last launch had begun.
void Regroup::take_over() {
  agents_.roster.interrupt("the supervisor was replaced");
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::launching) agents_.release(slot, Phase::vacant);
  }
  if (context_.state.finished) agents_.roster.close();
}

Decision Regroup::ready(const Slot& slot, const protocol::Ready& ready) {
  if (slot.dismissed) {
    agents_.send(slot, protocol::Dismiss{});
  } else {
    agents_.roster.ready(slot.member, ready);
  }
  return {};
}

// The survivors need not wait to hear what is to become of the slot.
void Regroup::died(const Slot& slot) {
  if (context_.running() && slot.joined) agents_.roster.lose(slot.member, "lost " + slot.name);
}

Decision Regroup::exited(const Slot& slot, const protocol::Exited& exit) {
  const bool engine = context_.job.train.has_value();
  // A command that has not left its loop has failed, whatever a shell around it makes of that.
  const bool clean = engine && exit.signal == 0 && (exit.code == 0 || exit.code == exit_resumable);
  if (context_.state.finished) {
    const auto edit = agents_.slots.edit(slot);
    edit->phase = Phase::done;
    if (!clean) edit->state = State::Failed;
    return {};
  }
  if (slot.dismissed || (slot.retiring && !slot.joined)) {
    agents_.slots.edit(slot)->phase = Phase::done;
    agents_.release(slot, Phase::vacant);
    return {};
  }
  return clean ? engine_finished(slot, exit)
               : program_failed(slot, program_failure(slot, exit, engine));
}

// No rank of the engine exits like this before the last checkpoint is published.
Decision Regroup::engine_finished(const Slot& slot, const protocol::Exited& exit) {
  JobState& state = context_.state;
  agents_.slots.edit(slot)->phase = Phase::done;
  state.finished = true;
  if (succeeded(exit)) {
    state.ending = {Ending::Kind::succeeded};
  } else if (!state.ending) {
    state.ending = {Ending::Kind::warned, "told to stop"};
  }
  state.stage = Stage::stopping;
  state.deadline = context_.now.time + context_.job.restart.silence;
  agents_.close_roster();
  return {};
}

Decision Regroup::program_failed(const Slot& slot, const Failure& failure) {
  const spec::JobSpec& job = context_.job;
  agents_.slots.edit(slot)->state = State::Failed;
  if (!failure.fatal.empty()) {
    // A newcomer's trouble, such as a node that lacks the data, is no reason to end the others'
    // work.
    if (slot.has_state || agents_.roster.with_state() == 0)
      return fail_for_good(context_, slot, failure.fatal, failure.code);
    // But a job of fixed size has no other place for it.
    if (!job.elastic() && context_.running()) {
      return give_up(
          slot, {Ending::Kind::failed,
                 fmt::format("the replacement for {} cannot start: {}", slot.name, failure.fatal),
                 failure.code});
    }
  }
  const bool replace = context_.running() && !slot.retiring;
  // From 128 on it was a signal, which says nothing about the program.
  const bool own_fault =
      job.restart_policy(*slot.role) == spec::RestartPolicy::exit_code && failure.code < 128;
  const bool has_taken_no_step = !slot.joined || (context_.ledger().failures > 0 &&
                                                  slot.member > context_.state.counted_member);
  if (replace && !count_error(context_, *agents_.slots.edit(slot), failure)) {
    if (slot.errors > 1) {
      context_.note(fmt::format("giving up after {} errors of {}; restart.max is {}", slot.errors,
                                slot.name, job.restart.max));
    }
    return give_up(slot, failure.ending());
  }
  if (replace && has_taken_no_step && restarts_if_stuck()) {
    const char* const why = slot.joined ? "no step has been taken since the last failure: "
                                        : "a replacement could not rejoin: ";
    return give_up(slot, {Ending::Kind::restart, why + failure.reason});
  }
  if (replace && (own_fault || !count(slot, failure))) return give_up(slot, failure.ending());

  context_.note(failure.reason);
  agents_.lose_program(slot, failure.what);
  if (replace) {
    const int in_a_row = agents_.slots.edit(slot)->failures++;
    agents_.start_later(slot, back_off(std::max(in_a_row, context_.ledger().failures - 1)));
  } else {
    agents_.release(slot, Phase::vacant);
  }
  return {};
}

Decision Regroup::failed(const Slot& slot, const Failure& failure) {
  if (failure.of_program) return program_failed(slot, failure);
  // If the node comes back while it is still in the step, srun aborts the step, --no-kill or not.
  if (failure.lost_node && !slot.in_joining_job()) context_.state.give_back = true;
  const bool counts = context_.running() && !slot.retiring && slot.phase == Phase::running;
  if (counts && !count(slot, failure)) return give_up(slot, failure.ending());
  context_.note(failure.reason);
  ++agents_.slots.edit(slot)->failures;
  agents_.lose_program(slot, failure.what);
  agents_.release(slot, Phase::vacant);
  return {};
}

// False if the job has had too many failures.
bool Regroup::count(const Slot& slot, const Failure& failure) {
  const spec::JobSpec& job = context_.job;
  const bool goes_on = job.elastic() && agents_.slots.counts().running > job.least_ranks();
  const bool harmless = goes_on && !slot.joined && agents_.roster.joined() > 0;
  if (!harmless) count_failure(context_, slot.member, failure);
  if (!within_budget(context_, slot, goes_on ? 1 : 0)) return false;
  // A job of fixed size that has lost a node is counted when it starts again elsewhere.
  if (job.elastic() || !context_.state.lost_nodes.contains(slot.node())) {
    using enum store::Setback::Kind;
    context_.status.count_restart(context_.now.unix_ms, failure.reason,
                                  job.elastic() ? replacement : restart);
  }
  return true;
}

// Ranks that have outlived the failure save their steps first.
Decision Regroup::give_up(const Slot& failed, Ending ending) {
  agents_.slots.edit(failed)->state = State::Failed;
  agents_.release(failed, Phase::done);
  // One that is still in the generation may have the state, and not have said so yet.
  const bool survivors = agents_.roster.joined() > 0;
  return survivors ? Decision::stop(std::move(ending)) : Decision::end(std::move(ending));
}

bool Regroup::replicated() const {
  return !context_.job.train || context_.job.train->strategy == engine::StrategyKind::allreduce;
}

// Where each rank has the whole state, one saves it alone: best the one that is known to live.
Decision Regroup::unreachable(const Slot& slot, Ending ending) {
  if (!replicated()) return Decision::end(std::move(ending));
  const Slot& saver = *std::ranges::min_element(agents_.slots, {}, [&](const Slot& each) {
    return std::tuple(!each.live(), !each.has_state, &each != &slot, each.member);
  });
  for (const Slot& each : agents_.slots) {
    if (each.live() && &each != &saver) agents_.release(each, Phase::done);
  }
  return Decision::stop(std::move(ending));
}

void Regroup::stop() {
  static const auto message = std::make_shared<const protocol::Message>(protocol::Stop{});
  for (const Slot& slot : agents_.slots) {
    if (!slot.live()) continue;
    if (slot.joined) {
      agents_.send(slot, message);
    } else {
      agents_.release(slot, Phase::vacant);
    }
  }
  // So that the Stop is ahead of any generation that the smaller quorum allows.
  agents_.deliver();
  update_quorum();
}

// A joining job may take any time to come, and so may a replacement that keeps failing.
bool Regroup::rank_zero_can_come() const {
  constexpr int most_tries = 3;
  const Slot& slot = agents_.slots[0];
  return slot.live() && slot.failures <= most_tries && (slot.joined || !slot.retiring);
}

void Regroup::update_quorum() {
  const spec::JobSpec& job = context_.job;
  Quorum quorum;
  if (context_.running()) {
    quorum = {.members = static_cast<size_t>(job.least_ranks()),
              .servers = job.servers(),
              .rank_zero = context_.state.wait_for_rank_zero && rank_zero_can_come()};
  }
  if (std::exchange(quorum_, quorum) != quorum) agents_.roster.set_quorum(quorum);
}

Decision Regroup::tick() {
  if (!context_.running()) {
    leave_stuck_ranks_behind();
    return watch_stop();
  }
  std::optional<Ending> too_few = sizing_.resize();
  if (too_few) return Decision::stop(*std::move(too_few));
  update_quorum();
  return restarts_if_stuck() ? watch_replacements() : Decision{};
}

// A replacement runs the command from its first line, which may need the other ranks, as an earlier
// stage with torch.distributed does. A job that has the keys for sgang.Run has promised otherwise.
bool Regroup::restarts_if_stuck() const { return !context_.job.takes_steps(); }

Decision Regroup::watch_replacements() {
  const Slots& slots = agents_.slots;
  const spec::Restart& restart = context_.job.restart;
  if (std::cmp_equal(agents_.roster.joined(), slots.size()) || !context_.reached(next_look_))
    return {};
  next_look_ = context_.now.time + restart.beat_interval();
  context_.wake_by(next_look_);
  const Duration patience = 3 * Duration(context_.state.startup_ms) + restart.silence;
  for (const Slot& slot : slots) {
    if (slot.phase == Phase::running && !slot.joined && !agents_.roster.waiting(slot.member) &&
        context_.now.time - slot.start_at > patience) {
      return give_up(slot, {Ending::Kind::restart,
                            fmt::format("the replacement for {} has not rejoined after {:.0f} s",
                                        slot.name, to_seconds(patience))});
    }
  }
  return {};
}

// In a stop there is no time to wait for restart.stall. A rank that has the whole state, and has
// left its generation, saves without those that do not come to the next.
void Regroup::leave_stuck_ranks_behind() {
  const bool waits = replicated() && agents_.roster.waiting_with_state() > 0;
  waiting_since_ = waits ? waiting_since_.value_or(context_.now.time) : std::optional<Time>();
  if (!waits) return;
  for (const Failure& failure : agents_.health.find_stuck(waiting_since_))
    failed(agents_.slots[failure.rank], failure);
}

// A program that is away from its loop, as in an evaluation, saves early. It gets a little longer
// to come back, and is then not waited for: it will do that work again when it resumes.
Decision Regroup::watch_stop() {
  constexpr Duration time_to_return = 5s;
  const store::Status& status = context_.status;
  const bool saved = !context_.job.train && status.saved_step == status.step;
  saved_since_ = saved ? saved_since_.value_or(context_.now.time) : std::optional<Time>();
  if (!saved_since_ || !context_.reached(*saved_since_ + time_to_return)) return {};
  // Only rank 0 reports each step at once, and it may be the one that is gone.
  if (agents_.health.highest_step() > status.saved_step) {
    saved_since_ = context_.now.time;
    context_.wake_by(*saved_since_ + time_to_return);
    return {};
  }
  context_.note("every step is saved; ending the ranks");
  return Decision::end(*context_.state.ending);
}

}  // namespace sgang::supervisor
