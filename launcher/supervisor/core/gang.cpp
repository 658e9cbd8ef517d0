#include "launcher/supervisor/core/gang.h"

#include "base/text.h"
#include "launcher/supervisor/core/budget.h"
#include "launcher/supervisor/core/regroup.h"
#include "launcher/supervisor/core/rescue.h"

namespace sgang::supervisor {
namespace {

MemberId member_named_in(const protocol::Message& message) {
  if (const auto* const started = std::get_if<protocol::Started>(&message)) return started->member;
  const auto* const exited = std::get_if<protocol::Exited>(&message);
  return exited != nullptr ? exited->member : 0;
}

}  // namespace

Gang::Gang(Context& context, Agents& agents, JoiningJobs& joining_jobs, Progress& progress)
    : context_(context),
      agents_(agents),
      joining_jobs_(joining_jobs),
      progress_(progress),
      sizing_(context, agents, joining_jobs),
      drain_(context, agents) {}

bool Gang::active() const { return context_.running() || context_.state.stage == Stage::stopping; }

void Gang::set_policy(Recovery recovery) {
  context_.state.recovery = recovery;
  switch (recovery) {
    case Recovery::restart:
      policy_ = std::make_unique<Restart>(context_, agents_);
      break;
    case Recovery::in_place:
      policy_ = std::make_unique<Regroup>(context_, agents_, sizing_);
      break;
    case Recovery::rescue:
      policy_ = std::make_unique<Rescue>(context_, agents_);
      break;
  }
}

void Gang::hand_over(const std::vector<Failure>& unanswered) {
  for (const Failure& failure : unanswered) {
    const Slot& slot = agents_.slots[failure.rank];
    if (active() && slot.live()) carry_out(policy_->failed(slot, failure));
  }
}

void Gang::launch() {
  JobState& state = context_.state;
  state.stage = Stage::running;
  state.false_start = false;
  state.forget_programs();
  broken_generations_.clear();
  set_policy(Recovery::restart);
  agents_.launch_all();
}

void Gang::take_over(const std::vector<SlotState>& slots) {
  JobState& state = context_.state;
  agents_.adopt(slots);
  joined_generation_ = state.formed ? context_.ledger().generation : 0;
  drain_.take_over();
  if (!active()) return;
  set_policy(state.recovery);
  if (context_.running() && !state.formed && agents_.slots.counts().launching > 0) {
    // Its srun may never have been started, and no rank has done any work.
    context_.status.reason = "the supervisor died as the ranks were starting";
    return drain();
  }
  if (state.stores_sent) agents_.send_stores();
  policy_->take_over();
  if (context_.running()) {
    joining_jobs_.cancel_waiting();
  } else if (!state.finished) {
    policy_->stop();
  }
}

void Gang::carry_out(Decision decision) {
  switch (decision.kind) {
    case Decision::Kind::carry_on:
      return;
    case Decision::Kind::stop:
      return stop(std::move(decision.ending));
    case Decision::Kind::end:
      return end(std::move(decision.ending));
    case Decision::Kind::relaunch:
      break;
  }
  JobState& state = context_.state;
  state.false_starts = state.false_start ? state.false_starts + 1 : 0;
  const Duration delay = back_off(std::max(context_.ledger().failures, state.false_starts));
  context_.status.reason = std::move(decision.ending.reason);
  context_.note(fmt::format("{}\nrestarting every rank in {:g} s", context_.status.reason,
                            to_seconds(delay)));
  state.relaunch_at = context_.now.time + delay;
  failed_launch_ |= state.false_start;
  // Slurm may be unable to load PMIx on some node. The supervisor can introduce the ranks itself.
  if (state.false_start && state.pmix_generation != 0 &&
      spec::find_option(context_.job.srun, "mpi") == nullptr) {
    state.mpi = "none";
  }
  drain();
}

void Gang::stop(Ending ending) {
  JobState& state = context_.state;
  const spec::JobSpec& job = context_.job;
  // The engine has nothing to save before its first generation is under way.
  if (!context_.running() || (job.train && !state.formed)) {
    // Whatever else was under way, the user's word is final.
    if (!state.ending || state.ending->kind == Ending::Kind::restart ||
        (ending.kind == Ending::Kind::cancelled && state.ending->kind > Ending::Kind::cancelled)) {
      state.ending = std::move(ending);
    }
    if (context_.running()) drain();
    return;
  }
  if (ending.kind == Ending::Kind::succeeded && job.linger)
    state.signal_at = context_.now.time + *job.linger;
  context_.note(ending.reason +
                (state.signal_at ? "; waiting for the others" : "; stopping the ranks"));
  state.ending = std::move(ending);
  state.stage = Stage::stopping;
  state.deadline = state.signal_at.value_or(context_.now.time) + job.restart.grace;
  policy_->stop();
}

void Gang::end(Ending ending) {
  context_.state.ending = std::move(ending);
  active() ? drain() : drain_.hurry();
}

const Slot* Gang::slot_for(const protocol::Hello& hello) {
  const bool joiner = hello.launch == 0 && hello.member == 0;
  const Slot* slot = active() ? agents_.slots.of_task(hello.launch, hello.task) : nullptr;
  if (slot != nullptr)
    return slot->agent == 0 && slot->state != store::State::Failed ? slot : nullptr;
  if (!joiner) return nullptr;
  joining_jobs_.arrived();
  if (!context_.running() || context_.state.recovery != Recovery::in_place) return nullptr;
  slot = sizing_.slot_for_joiner();
  if (slot != nullptr) agents_.expect_joiner(*slot, hello.task);
  return slot;
}

void Gang::on(const event::Connected& connected) {
  const Slot* const slot = slot_for(connected.hello);
  if (slot == nullptr) return agents_.turn_away(connected);
  agents_.connect(*slot, connected);
  if (slot->phase == Phase::idle) policy_->admit(*slot);
}

void Gang::on(const event::Received& received) {
  if (const Slot* const slot = agents_.slots.of_agent(received.agent)) {
    agents_.health.heard(*slot);
    if (std::holds_alternative<protocol::Beat>(received.message)) agents_.answer_beat(*slot);
    hear(*slot, received.message);
    agents_.deliver();
  } else if (const auto leaving = agents_.leaving.find(received.agent);
             leaving != agents_.leaving.end()) {
    leaving->second.heard = context_.now.time;
    if (std::holds_alternative<protocol::Exited>(received.message))
      leaving->second.has_program = false;
    const auto* const beat = std::get_if<protocol::Beat>(&received.message);
    if (beat != nullptr && beat->saving) drain_.wait_for_save();
    hear_of_rescued_state(received.message);
  }
}

// Any agent may say these, with or without a program. False for any other message.
bool Gang::hear_of_rescued_state(const protocol::Message& message) {
  if (const auto* const notice = std::get_if<protocol::Notice>(&message)) {
    context_.note(notice->text);
    return true;
  }
  const auto* const saved = std::get_if<protocol::Saved>(&message);
  const bool kept = context_.ledger().loop_is_kept;
  if (saved == nullptr || !(kept || saved->loop)) return false;
  if (kept) progress_.kept_loop_saved(*saved);
  return true;
}

void Gang::hear(const Slot& slot, const protocol::Message& message) {
  if (std::holds_alternative<protocol::Warned>(message)) return warned(slot);
  if (hear_of_rescued_state(message) || slot.phase != Phase::running) return;
  Slots& slots = agents_.slots;
  if (slot.awaits_start) {
    if (member_named_in(message) != slot.member) return;
    slots.edit(slot)->awaits_start = false;
  }
  progress_.hear(slot, message);
  std::visit(protocol::Overloaded{
                 [&](const protocol::Beat& beat) { agents_.health.is_at(slot, beat.step); },
                 [&](const protocol::Started& started) {
                   const auto edit = slots.edit(slot);
                   edit->pid = started.pid;
                   edit->state = store::State::Running;
                   context_.status_changed = true;
                 },
                 [&](const protocol::Died&) { policy_->died(slot); },
                 [&](const protocol::Exited& exit) {
                   context_.status_changed = true;
                   broken_generations_.clear();
                   if (exit.member == slot.member) carry_out(policy_->exited(slot, exit));
                 },
                 [&](const protocol::Failed& failed) { slots.edit(slot)->fatal = failed.reason; },
                 [&](const protocol::Declare& news) { slots.edit(slot)->declared = news.recovery; },
                 [&](const protocol::Ready& news) { ready(slot, news); },
                 [&](const protocol::Fetch& fetch) { agents_.roster.fetch(slot.member, fetch); },
                 [&](const protocol::Addresses& known) { agents_.roster.learn(known); },
                 [&](const protocol::Joined& news) { joined(slot, news); },
                 [&](const protocol::Concluded&) { left_loop(slot); },
                 [&](const protocol::Keeping& news) { slots.edit(slot)->store_port = news.port; },
                 [&](const protocol::LoopBegan& news) { kept_loop_began(news); },
                 [&](const protocol::LoopEnded&) {
                   // What follows may have checkpoints of its own, which restart.requeue is for.
                   if (context_.job.restart.requeue && context_.running())
                     context_.ledger().takes_steps = false;
                 },
                 [&](const protocol::Stepped& stepped) {
                   agents_.health.progressed();
                   broken_generations_.clear();
                   count_progress(context_, stepped.step);
                 },
                 [&](const protocol::Evaluated&) { agents_.health.progressed(); },
                 [&](const protocol::Saved&) { agents_.health.progressed(); },
                 [](const auto&) {},
             },
             message);
}

void Gang::ready(const Slot& slot, const protocol::Ready& ready) {
  if (!slot.joined) leave_rescue();
  if (!slot.live()) return;
  if (!ready.cause.empty() && !agents_.health.is_aborted(slot))
    broken_generations_.insert(agents_.roster.generation());
  agents_.health.clear_abort(slot);
  // A rank may report a death just before the dead one's agent does, so one is never enough.
  if (std::ssize(broken_generations_) > context_.job.restart.max + 2) {
    broken_generations_.clear();
    carry_out(policy_->unreachable(
        slot, {Ending::Kind::failed,
               fmt::format("the ranks cannot reach each other: {} {}", slot.name, ready.cause)}));
    if (!slot.live()) return;
  }
  carry_out(policy_->ready(slot, ready));
}

void Gang::joined(const Slot& slot, const protocol::Joined& joined) {
  JobState& state = context_.state;
  if (!slot.joined) return;
  {
    const auto edit = agents_.slots.edit(slot);
    edit->transport = joined.transport;
    edit->failures = 0;
    edit->has_state = true;
  }
  agents_.roster.confirm(slot.member);
  context_.status_changed = true;
  if (joined.generation <= joined_generation_) return;
  joined_generation_ = joined.generation;
  agents_.health.progressed();
  if (std::exchange(state.formed, true)) {
    context_.note(fmt::format("generation {}: {} from step {}", joined.generation,
                              counted(agents_.roster.joined(), "rank"), joined.step));
    return;
  }
  // One rank can get this far only if all have finalized PMIx.
  const spec::JobSpec& job = context_.job;
  const bool in_place = !job.on_mpi() && (job.train || slot.declared == Recovery::in_place);
  if (job.on_mpi())
    context_.note(
        "collectives are on MPI, so a death restarts every rank from the last checkpoint");
  if (!job.train && (in_place || job.stepping || job.on_mpi())) {
    // What was saved before is then another run's.
    if (!context_.saves_steps() && joined.step == 0 && !job.stepping)
      context_.status.saved_step.reset();
    context_.ledger().takes_steps = true;
  }
  state.startup_ms = std::chrono::ceil<Duration>(context_.now.time - slot.start_at).count();
  if (in_place) go_on_in_place();
}

// The ranks now have state that is worth keeping.
void Gang::go_on_in_place() {
  const std::vector<Failure> unanswered = policy_->take_unanswered();
  set_policy(Recovery::in_place);
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::done) agents_.release(slot, Phase::vacant);
  }
  if (!context_.running()) policy_->stop();
  hand_over(unanswered);
}

// Once every program has opened a kept loop.
void Gang::introduce_stores() {
  JobState& state = context_.state;
  if (state.stores_sent || state.halting || state.recovery == Recovery::in_place ||
      agents_.slots.counts().keeping < context_.allocation.ranks) {
    return;
  }
  state.stores_sent = true;
  agents_.send_stores();
  if (state.recovery == Recovery::rescue || !context_.job.allows_rescue()) return;
  const std::vector<Failure> unanswered = policy_->take_unanswered();
  set_policy(Recovery::rescue);
  hand_over(unanswered);
  context_.wake_by(context_.now.time);
}

// A later stage of the command has turned to sgang's library, and has checkpoints of its own.
void Gang::leave_rescue() {
  JobState& state = context_.state;
  // An exit that asks for a requeue cannot be handed over, so it is answered now.
  if (state.recovery == Recovery::rescue) carry_out(policy_->tick());
  if (!context_.running() || state.halting) return;
  if (store::Ledger& ledger = context_.ledger(); std::exchange(ledger.loop_is_kept, false)) {
    context_.status.saved_step.reset();
    ledger.step_at_requeue.reset();
    ledger.takes_steps = false;
  }
  if (state.recovery != Recovery::rescue) return;
  const std::vector<Failure> unanswered = policy_->take_unanswered();
  for (const Slot& slot : agents_.slots) {
    if (slot.phase == Phase::idle) agents_.slots.edit(slot)->phase = Phase::done;
  }
  set_policy(Recovery::restart);
  policy_->take_over();
  hand_over(unanswered);
}

void Gang::kept_loop_began(const protocol::LoopBegan& began) {
  // An agent repeats this to a supervisor that has taken over.
  if (std::exchange(context_.state.loop, began.loop) == began.loop) return;
  store::Ledger& ledger = context_.ledger();
  const bool is_new = ledger.highest_loop < began.loop;
  if (is_new) {
    ledger.highest_loop = began.loop;
    ledger.highest_step = 0;
    ledger.step_at_requeue.reset();
  }
  if (!std::exchange(ledger.loop_is_kept, true) || is_new) context_.status.saved_step.reset();
  ledger.takes_steps = true;
  progress_.kept_loop_began(began);
  count_progress(context_, began.step);
}

void Gang::left_loop(const Slot& slot) {
  JobState& state = context_.state;
  if (state.left_loop || !slot.joined) return;
  const bool in_place = state.recovery == Recovery::in_place;
  // What the script does after its loop may be the work of the rank that is missing.
  if (in_place && agents_.health.is_aborted(slot) && context_.running())
    return carry_out(Decision::relaunch("a rank was lost as training ended"));
  state.left_loop = true;
  // Without the keys for sgang.Run, what follows may be another stage, with checkpoints of its own.
  if (!context_.job.stepping && context_.running()) context_.ledger().takes_steps = false;
  if (!in_place) return;
  agents_.close_roster();
  joining_jobs_.cancel_waiting();
  set_policy(Recovery::restart);
}

void Gang::warned(const Slot& slot) {
  if (!slot.in_joining_job()) return stop({Ending::Kind::warned, "told to stop"});
  if (!context_.running() || slot.retiring || !slot.live()) return;
  if (context_.state.recovery != Recovery::in_place) return;
  context_.note(fmt::format("the joining job of {} is ending", slot.name));
  sizing_.retire(slot);
}

void Gang::on(const event::Disconnected& disconnected) {
  agents_.has_left(disconnected.agent);
  if (const Slot* const slot = agents_.slots.of_agent(disconnected.agent))
    lose(agent_failure(*slot, "lost its agent", false));
}

void Gang::on(const event::SrunEnded& ended) {
  agents_.srun_ended(ended.launch);
  for (const int rank : agents_.slots.of_launch(ended.launch)) {
    const Slot& slot = agents_.slots[rank];
    if (slot.phase != Phase::launching) continue;
    lose(agent_failure(slot, "could not be started: srun " + ended.how, context_.state.formed));
  }
}

void Gang::lose(const Failure& failure) {
  const Slot& slot = agents_.slots[failure.rank];
  if (!active()) return;
  if (!failure.evicted) agents_.disconnect(slot, failure.lost_node);
  if (!slot.live()) return;
  if (failure.lost_node) agents_.lose_node(slot.node());
  broken_generations_.clear();
  context_.status_changed = true;
  carry_out(policy_->failed(slot, failure));
  agents_.deliver();
}

void Gang::tick() {
  if (active()) watch_health();
  if (active()) carry_out(policy_->tick());
  if (context_.running()) introduce_stores();
  if (context_.running()) agents_.start_those_due();
  if (context_.state.stage == Stage::stopping) watch_stop();
  if (context_.state.stage == Stage::draining) finish_draining();
  agents_.deliver();
  context_.state.agents_leaving = !agents_.leaving.empty();
}

void Gang::watch_health() {
  Health& health = agents_.health;
  for (const Failure& failure : health.find_silent()) lose(failure);
  // srun may wait any time for its step, and a command may take any time to reach its loop.
  const JobState& state = context_.state;
  const bool steps = state.recovery == Recovery::in_place ||
                     (context_.job.stepping && state.formed && !state.left_loop) ||
                     (context_.job.train && agents_.slots.counts().launching == 0);
  if (!active() || !steps || context_.state.finished || !health.stalled()) return;
  agents_.roster.interrupt("the job " + health.stall_text());
  agents_.deliver();
  for (const Failure& failure : health.find_stuck(std::nullopt)) {
    if (agents_.slots[failure.rank].live()) lose(failure);
  }
}

void Gang::watch_stop() {
  JobState& state = context_.state;
  const Slots::Counts& counts = agents_.slots.counts();
  // An agent with rescued state may have yet to call a new supervisor, and must not miss its
  // Release.
  const bool ranks_left = state.recovery == Recovery::rescue
                              ? counts.running > 0 || agents_.awaits_calls()
                              : counts.live > 0;
  if (ranks_left && !context_.reached(state.deadline)) return;
  if (ranks_left) context_.note("restart.grace has run out; killing the ranks");
  const bool saved =
      !context_.job.train && context_.status.saved_step >= agents_.health.highest_step();
  if (state.recovery == Recovery::in_place && !state.finished && !saved)
    state.ending->reason += " (the steps since its last checkpoint were not saved)";
  drain();
}

void Gang::drain() {
  if (std::optional<Ending>& ending = context_.state.ending;
      ending && ending->kind == Ending::Kind::restart) {
    context_.status.reason = ending->reason;
    context_.note("restarting every rank");
    context_.ledger().decision.reset();
    ending.reset();
  }
  joining_jobs_.cancel_all();
  drain_.begin();
}

void Gang::finish_draining() {
  JobState& state = context_.state;
  if (!drain_.finished()) return;
  if (state.ending) {
    tell_of_unsaved_steps();
    state.stage = Stage::over;
    context_.status_changed = true;
  } else if (context_.reached(state.relaunch_at)) {
    context_.status.count_restart(context_.now.unix_ms, context_.status.reason);
    launch();
  }
}

void Gang::tell_of_unsaved_steps() {
  Ending& ending = *context_.state.ending;
  const store::Status& status = context_.status;
  if (context_.state.recovery != Recovery::rescue || !status.ledger.loop_is_kept ||
      ending.kind < Ending::Kind::cancelled || status.step <= status.saved_step.value_or(0)) {
    return;
  }
  constexpr std::string_view words = "the steps since its last checkpoint were not saved";
  // The verdict on a warning has Slurm's reason in place of this one.
  if (ending.kind == Ending::Kind::warned) context_.note(std::string(words));
  ending.reason.insert(std::min(ending.reason.find('\n'), ending.reason.size()),
                       fmt::format(" ({})", words));
}

}  // namespace sgang::supervisor
