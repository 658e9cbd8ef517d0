#include "launcher/supervisor/core/agents.h"

#include <fmt/core.h>

namespace sgang::supervisor {
namespace {

Roster empty_roster(const Context& context) {
  std::vector<protocol::RoleSize> roles;
  for (const spec::Role& role : context.job.roles) roles.push_back({role.name, role.tasks()});
  return Roster(std::move(roles), context.status.ledger.generation);
}

// Which task of a launch of `tasks` holds a rank. Those left without one are the last workers.
std::optional<int> task_of(const Slot& slot, const spec::JobSpec& job, int tasks) {
  const int vacant = job.ranks() - tasks;
  if (slot.server) return slot.rank - vacant;
  return slot.rank < tasks - job.servers() ? std::optional(slot.rank) : std::nullopt;
}

}  // namespace

Agents::Agents(Context& context)
    : slots(context.job),
      roster(empty_roster(context)),
      health(context, slots, roster),
      context_(context) {}

void Agents::reset_roster() { roster = empty_roster(context_); }

void Agents::adopt(const std::vector<SlotState>& states) {
  for (const SlotState& state : states) {
    const Slot& slot = slots[state.rank];
    static_cast<SlotState&>(*slots.edit(slot)) = state;
    if (!slot.live()) continue;
    // A failure that had yet to be answered is reported again, or found again.
    if (slot.state == store::State::Failed) slots.edit(slot)->state = store::State::Pending;
    health.expect_report(slot, context_.job.restart.silence);
    held_[slot.rank];
    if (slot.phase == Phase::backing_off) backing_off_.emplace(slot.start_at, slot.rank);
    if (slot.joined) {
      roster.adopt(slot.member, slot.rank, slot.has_state);
    } else if (slot.member != 0 && !slot.dismissed) {
      roster.add(slot.member, slot.rank);
    }
    if (slot.retiring) roster.retire(slot.member);
  }
}

void Agents::expect(const Slot& slot, uint64_t launch, uint64_t task) {
  const auto edit = slots.edit(slot);
  edit->clear_program();
  edit->phase = Phase::launching;
  edit->launch = launch;
  edit->task = task;
  edit->endpoint = {};
  edit->retiring = false;
  context_.status_changed = true;
}

void Agents::enlist(const Slot& slot) {
  slots.edit(slot)->member = ++context_.ledger().members;
  roster.add(slot.member, slot.rank);
}

void Agents::launch_all() {
  const int size = context_.allocation.ranks;
  const uint64_t launch = ++context_.ledger().launches;
  // On MPI, PMIx is that library's.
  const bool pmix =
      context_.job.train && !context_.job.on_mpi() && context_.state.mpi.starts_with("pmix");
  placement_.reset();
  reset_roster();
  roster.set_quorum({.members = static_cast<size_t>(size)});
  for (const Slot& slot : slots) {
    if (const std::optional<int> task = task_of(slot, context_.job, size)) {
      expect(slot, launch, *task);
      health.expect_report(slot, std::nullopt);
      enlist(slot);
      slots.edit(slot)->joined = pmix;
    } else {
      slots.edit(slot)->phase = Phase::vacant;
    }
  }
  context_.state.pmix_generation = pmix ? roster.assume_generation() : 0;
  context_.ledger().generation = roster.generation();
  sruns_.insert(launch);
  context_.act(action::Launch{launch, context_.state.mpi});
}

void Agents::launch_at_home(const Slot& slot) {
  const uint64_t launch = ++context_.ledger().launches;
  expect(slot, launch, 0);
  health.expect_report(slot, context_.job.restart.silence);
  sruns_.insert(launch);
  context_.act(action::LaunchOne{launch, slot.rank, slot.home, slots.at_home_on(slot.home)});
}

void Agents::expect_joiner(const Slot& slot, uint64_t slurm_job) {
  expect(slot, 0, slurm_job);
  health.expect_report(slot, context_.job.restart.silence);
  context_.status.slurm_jobs.push_back(slurm_job);
}

void Agents::connect(const Slot& slot, const event::Connected& connected) {
  {
    const auto edit = slots.edit(slot);
    edit->agent = connected.agent;
    edit->endpoint = connected.hello.endpoint;
    if (!slot.in_joining_job()) edit->home = slot.endpoint.node;
    if (slot.phase == Phase::launching) edit->phase = Phase::idle;
  }
  health.reported(slot);
  if (context_.state.own_address.empty()) context_.state.own_address = connected.own_address;
  context_.status_changed = true;
  if (slot.phase == Phase::running && connected.hello.member != slot.member) {
    slots.edit(slot)->awaits_start = true;
    start(slot, true);
  }
  if (const auto held = held_.extract(slot.rank)) {
    for (const SharedMessage& message : held.mapped()) send(slot, message);
  }
}

void Agents::end_launches() {
  if (!std::exchange(sruns_, {}).empty()) context_.act(action::EndLaunches{});
}

// A command's first ranks are told where all the others are. The engine's, and any that come later,
// need only know their own place.
plan::Place Agents::place_of(const Slot& slot) {
  const int size = context_.allocation.ranks;
  if (context_.job.train || context_.state.recovery == Recovery::in_place) {
    protocol::Endpoint master;
    if (!context_.job.train)
      master = plan::as_seen_by_others(slots[0].endpoint, context_.state.own_address);
    return {.rank = slot.rank,
            .size = std::max({size, slots.counts().live, slot.server ? 0 : slot.rank + 1}),
            .on_node_known = false,
            .address = slot.endpoint.address,
            .master = std::move(master)};
  }
  if (!placement_) {
    std::vector<protocol::Endpoint> endpoints;
    for (int rank = 0; rank < size; ++rank) endpoints.push_back(slots[rank].endpoint);
    placement_.emplace(std::move(endpoints), context_.state.own_address);
  }
  return placement_->place(slot.rank, context_.allocation.ranks_need_peers);
}

// A program that finds no checkpoint then knows that they have vanished. A kept loop's step says
// nothing about the checkpoints of a later stage that uses sgang's library.
uint64_t Agents::known_saved_step() const {
  if (context_.ledger().loop_is_kept) return 0;
  return context_.job.stepping || context_.saves_steps() ? context_.status.saved_step.value_or(0)
                                                         : 0;
}

void Agents::start(const Slot& slot, bool again) {
  if (slot.member == 0) enlist(slot);
  if (!again) {
    slots.edit(slot)->phase = Phase::running;
    slots.edit(slot)->start_at = context_.now.time;
    health.clear_abort(slot);
    health.progressed();
  }
  // After a takeover its agent may have yet to call again, and is told then.
  if (slot.agent == 0) return;
  const JobState& state = context_.state;
  auto start = std::make_shared<protocol::Start>(
      protocol::Start{.member = slot.member,
                      .place = place_of(slot),
                      .pmix_generation = state.formed ? 0 : state.pmix_generation,
                      .saved_step = known_saved_step()});
  start->place.restarts = context_.status.restarts;
  context_.act(action::StartProgram{slot.agent, std::move(start)});
}

void Agents::start_later(const Slot& slot, Duration delay) {
  const auto edit = slots.edit(slot);
  edit->clear_program();
  edit->phase = Phase::backing_off;
  edit->state = store::State::Restarting;
  edit->start_at = context_.now.time + delay;
  backing_off_.emplace(slot.start_at, slot.rank);
  context_.status_changed = true;
}

void Agents::start_those_due() {
  while (!backing_off_.empty() && context_.reached(backing_off_.begin()->first)) {
    const auto [time, rank] = backing_off_.extract(backing_off_.begin()).value();
    const Slot& slot = slots[rank];
    if (slot.phase == Phase::backing_off && slot.start_at == time) start(slot);
  }
}

void Agents::start_all_again() {
  reset_roster();
  roster.set_quorum({.members = static_cast<size_t>(context_.allocation.ranks)});
  for (const Slot& slot : slots) {
    if (!slot.live()) continue;
    slots.edit(slot)->clear_program();
    start(slot);
  }
  context_.status_changed = true;
}

void Agents::send(const Slot& slot, SharedMessage message) {
  if (slot.agent != 0) return context_.act(action::Send{slot.agent, std::move(message)});
  if (const auto held = held_.find(slot.rank); held != held_.end())
    held->second.push_back(std::move(message));
}

void Agents::send(const Slot& slot, protocol::Message message) {
  send(slot, std::make_shared<const protocol::Message>(std::move(message)));
}

void Agents::send_to_running(protocol::Message message) {
  const auto shared = std::make_shared<const protocol::Message>(std::move(message));
  for (const Slot& slot : slots) {
    if (slot.phase == Phase::running) send(slot, shared);
  }
}

void Agents::send_stores() {
  protocol::Stores all;
  for (int rank = 0; rank < context_.allocation.ranks; ++rank) {
    all.stores.push_back(plan::as_seen_by_others(slots[rank].endpoint, context_.state.own_address));
    all.stores.back().port = slots[rank].store_port;
  }
  const auto shared = std::make_shared<const protocol::Message>(std::move(all));
  for (const Slot& slot : slots) send(slot, shared);
}

void Agents::deliver() {
  if (!roster.has_messages()) return;
  context_.ledger().generation = roster.generation();
  const uint64_t saved_step = known_saved_step();
  SharedMessage saved;
  for (Outgoing& outgoing : roster.take_messages()) {
    if (outgoing.slot < 0 || slots[outgoing.slot].member != outgoing.to) continue;
    const Slot& slot = slots[outgoing.slot];
    const protocol::Message& message = *outgoing.message;
    if (const auto* const issue = std::get_if<protocol::Issue>(&message)) {
      health.progressed();
      // A script may have set things up for rank 0 alone. Any rank of the engine can do its work.
      if (issue->rank == 0)
        context_.state.wait_for_rank_zero = slot.rank == 0 && !context_.job.train;
      if (!slot.joined) slots.edit(slot)->joined = true;
      // If the state is lost, the member must know that there is a checkpoint to be found.
      if (!saved && saved_step != 0)
        saved = std::make_shared<const protocol::Message>(protocol::Saved{saved_step});
      if (saved) send(slot, saved);
    } else if (std::holds_alternative<protocol::Abort>(message)) {
      health.aborted(slot);
    } else if (std::holds_alternative<protocol::Dismiss>(message)) {
      const auto edit = slots.edit(slot);
      edit->joined = edit->has_state = false;
      edit->dismissed = true;
    }
    send(slot, std::move(outgoing.message));
  }
}

void Agents::answer_beat(const Slot& slot) {
  static const auto beat = std::make_shared<const protocol::Message>(protocol::Beat{});
  send(slot, beat);
}

void Agents::lose_program(const Slot& slot, const std::string& what) {
  const MemberId member = slot.member;
  {
    const auto edit = slots.edit(slot);
    edit->member = 0;
    edit->joined = edit->has_state = false;
  }
  roster.lose(member, fmt::format("lost {} ({})", slot.name, what));
}

protocol::Release Agents::release_order(bool last) const {
  const std::optional<Ending>& ending = context_.state.ending;
  return {.last = last || ending, .succeeded = ending && ending->kind == Ending::Kind::succeeded};
}

void Agents::release(const Slot& slot, Phase next) {
  if (slot.agent != 0) {
    send(slot, release_order(next == Phase::vacant));
    const bool has_program = slot.phase == Phase::running && !store::has_ended(slot.state);
    leaving[slot.agent] = {slot.node(), health.last_heard(slot), has_program};
  } else if (held_.erase(slot.rank) != 0 && slot.phase == Phase::running) {
    fence(health.last_heard(slot));
  }
  const MemberId member = slot.member;
  {
    const auto edit = slots.edit(slot);
    edit->agent = edit->member = 0;
    edit->joined = edit->has_state = false;
    edit->phase = next;
  }
  if (member != 0) roster.lose(member, slot.name + " has left");
  context_.status_changed = true;
}

void Agents::release_all() {
  reset_roster();
  for (const Slot& slot : slots) {
    if (slot.phase != Phase::vacant) release(slot, Phase::done);
  }
}

void Agents::close_roster() {
  roster.close();
  for (const Slot& slot : slots) {
    if (slot.live() && !slot.joined) release(slot, Phase::vacant);
  }
}

void Agents::turn_away(const event::Connected& connected) {
  context_.act(action::Send{connected.agent,
                            std::make_shared<const protocol::Message>(release_order(false))});
  leaving[connected.agent] = {connected.hello.endpoint.node, context_.now.time,
                              connected.hello.member != 0};
}

void Agents::disconnect(const Slot& slot, bool silent) {
  if (slot.phase == Phase::running) silent ? fence(health.last_heard(slot)) : fence_briefly();
  held_.erase(slot.rank);
  if (slot.agent == 0) return;
  context_.act(action::Drop{slot.agent});
  slots.edit(slot)->agent = 0;
}

void Agents::has_left(AgentId agent) {
  const auto gone = leaving.extract(agent);
  if (gone && gone.mapped().has_program) fence_briefly();
}

// Its lease began no later than its last beat was heard, and it may take a moment to notice the
// end.
void Agents::fence(Time last_heard) {
  const spec::Restart& restart = context_.job.restart;
  fence_from(last_heard + restart.beat_interval() + restart.lease());
}

// An agent whose lease has run out hangs up first, and then ends its program.
void Agents::fence_briefly() { fence_from(context_.now.time); }

void Agents::fence_from(Time terminated) {
  JobState& state = context_.state;
  const bool ends_at_once = context_.job.train || state.recovery == Recovery::in_place;
  const Time ended = terminated + (ends_at_once ? 0ms : spec::Restart::time_to_terminate);
  state.fenced_until = std::max(state.fenced_until, ended);
}

void Agents::lose_node(const std::string& node) {
  if (node.empty()) return;
  context_.state.lost_nodes.insert(node);
  context_.ledger().lost_nodes[node] = context_.now.unix_ms;
}

}  // namespace sgang::supervisor
