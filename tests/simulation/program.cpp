#include <csignal>

#include "world.h"

namespace sgang::simulation {

void Generation::try_to_complete() {
  if (broken || arrived < std::ssize(members)) return;
  for (const Program* member : members) {
    if (!member->healthy() || !world.network.joins(member->node(), members.front()->node())) return;
  }
  Program::Result result{.collective = collective, .stop = stop, .regroup = regroup};
  if (collective == Collective::join) {
    const auto ahead = std::ranges::max(
        members, {}, [](const Program* one) { return one->has_state ? one->step + 1 : 0; });
    result.from_checkpoint = !ahead->has_state || world.scenario.program == ProgramKind::sharded;
    result.step = result.from_checkpoint ? world.disk.checkpoint : ahead->step;
    for (const Program* member : members) {
      if (member->held_step() <= result.step) continue;
      result.from_checkpoint = false;
      result.step = member->held_step();
    }
    world.oracle.generation_begins(*this, result.step);
  }
  arrived = 0;
  stop = regroup = false;
  for (Program* member : members) member->complete_soon(result);
}

void Generation::break_for(const Program* lost, bool noticeably) {
  broken = true;
  for (Program* member : members) {
    if (member == nullptr || member == lost || member->generation != this || !noticeably) continue;
    if (lost == nullptr || world.network.joins(member->node(), lost->node()))
      member->notice_broken_soon();
  }
}

Program::Program(World& world, Agent& agent, const protocol::Start& start)
    : slot(start.place.rank),
      member(start.member),
      started(world.clock.now()),
      launch_of_all(agent.keeper().launches_of_all),
      attempt(start.place.restarts),
      world_(world),
      agent_(agent),
      size_(start.place.size),
      pmix_generation_(start.pmix_generation),
      known_saved_(start.saved_step) {
  world.trace("member {} starts in slot {} on n{}", member, slot, node());
  world.oracle.program_starts(*this);
  if (world.scenario.staged && !start.place.on_node_known) {
    if (world.random.chance(50)) fail(1, "DistStoreError: timed out", world.random.below(3000));
    return;
  }
  after(world.random.between(10, world.scenario.job.train ? 150 : 1200), &Program::begin);
}

int Program::node() const { return agent_.node(); }
uint64_t Program::held_step() const { return agent_.held_step(); }
bool Program::in_joining_job() const { return agent_.launch() == 0; }
const Keeper& Program::keeper() const { return agent_.keeper(); }

bool Program::in_place() const { return (world_.scenario.job.train || declared_) && !left_loop_; }

void Program::after(Ms delay, void (Program::*work)()) {
  world_.clock.after(delay, [this, work, epoch = epoch_] {
    if (healthy() && epoch == epoch_) (this->*work)();
  });
}

void Program::begin() {
  const ProgramKind kind = world_.scenario.program;
  handles_warning_ = kind != ProgramKind::run;
  if (kind == ProgramKind::rescued) return agent_.tell(protocol::Keeping{1000 + slot});
  if (kind == ProgramKind::plain) {
    enter(0, agent_.launch(), slot, size_);
  } else if (pmix_generation_ != 0) {
    enter(pmix_generation_, 0, static_cast<int>(agent_.task()), size_);
  } else {
    return ask_for_generation("");
  }
  aborted_ != 0 && aborted_ == generation->number ? broken() : arrive(Collective::join);
}

void Program::ask_for_generation(std::string cause) {
  asked = world_.clock.now();
  world_.trace("member {} asks for a generation", member);
  agent_.tell(protocol::Ready{"address", std::move(cause), static_cast<uint64_t>(node()) + 1});
}

Generation& Program::enter(uint64_t number, uint64_t launch, int own_rank, int size) {
  auto found = std::ranges::find_if(world_.generations, [&](const Generation& one) {
    return one.keeper == &keeper() && one.number == number && one.launch == launch;
  });
  generation = found != world_.generations.end()
                   ? &*found
                   : &world_.generations.emplace_back(Generation{world_, &keeper(), number, launch,
                                                                 std::vector<Program*>(size)});
  if (std::ssize(generation->members) != size || own_rank >= size ||
      generation->members[own_rank] != nullptr) {
    world_.fail("the members of generation {} disagree on their ranks", number);
  }
  generation->members[rank = own_rank] = this;
  stopping_ = regrouping_ = false;
  if (generation->broken) notice_broken_soon();
  return *generation;
}

void Program::enter(const protocol::Issue& issue) {
  if (generation != nullptr) world_.fail("member {} was issued a generation while in one", member);
  world_.trace("member {} is issued generation {}", member, issue.generation);
  list_.apply(issue);
  world_.oracle.issued(*this, issue);
  Generation& entered = enter(issue.generation, 0, issue.rank, issue.size);
  if (entered.listed.empty()) entered.listed = list_.members();
  if (entered.listed != list_.members() || entered.listed[rank].id != member)
    world_.fail("the members of generation {} have different lists", issue.generation);
  if (world_.scenario.program == ProgramKind::run && !std::exchange(declared_, true)) {
    handles_warning_ = true;
    agent_.tell(protocol::Declare{protocol::Recovery::in_place});
  }
  if (world_.scenario.program == ProgramKind::restarting_run) agent_.tell(protocol::Declare{});
  arrive(Collective::join);
}

void Program::receive(const protocol::Message& message) {
  if (std::holds_alternative<protocol::Signal>(message)) {
    stop_ = true;
    return warn();
  }
  if (std::holds_alternative<protocol::Halt>(message))
    return hand_over_and_die(Death::by_supervisor, SIGKILL,
                             world_.random.chance(10) ? 12'000 : 200);
  if (!healthy()) return;
  std::visit(protocol::Overloaded{
                 [&](const protocol::Stores& all) {
                   if (std::ssize(all.stores) != size_ || all.stores[slot].port != 1000 + slot)
                     world_.fail("member {} is given the wrong stores", member);
                   if (rank >= 0) return;
                   enter(0, attempt + 1, slot, size_);
                   arrive(Collective::join);
                 },
                 [&](const protocol::Issue& issue) { enter(issue); },
                 [&](const protocol::Abort& abort) {
                   world_.trace("member {} is told to abort: {}", member, abort.reason);
                   aborted_ = abort.generation;
                   if (generation == nullptr || generation->number != aborted_) return;
                   // It may be past the collective's last message.
                   after(world_.random.below(10), &Program::broken);
                 },
                 [&](const protocol::Regroup& regroup) { regroup_ = regroup.generation; },
                 [&](const protocol::Stop&) { stop_ = true; },
                 [&](const protocol::Saved& saved) { known_saved_ = saved.step; },
                 [&](const protocol::Dismiss&) { exit(Death::by_supervisor, {}); },
                 [](const auto&) {},
             },
             message);
}

// It takes no more steps meanwhile.
void Program::hand_over_and_die(Death how, int signal, Ms longest) {
  if (std::exchange(terminating_, true)) return;
  ++epoch_;
  if (generation != nullptr) generation->break_for(this, false);
  world_.clock.after(world_.random.below(longest), [this, how, signal] {
    if (healthy() && has_state) agent_.hold(step);
    kill(how, signal);
  });
}

void Program::warn() {
  if (world_.scenario.rescued()) return hand_over_and_die(Death::by_slurm, SIGTERM, 200);
  if (in_place() || !healthy()) return;
  if (!handles_warning_ || left_loop_) return kill(Death::by_slurm, SIGTERM);
  stop_ = true;
}

void Program::notice_broken_soon() {
  // One that can go on may not notice by itself, and must then be told.
  if (!in_place() || world_.random.chance(50))
    after(world_.random.between(1, 300), &Program::broken);
}

void Program::leave_generation(bool agreed) {
  ++epoch_;
  if (Generation* const left = std::exchange(generation, nullptr); left != nullptr && !agreed)
    left->break_for(this, false);
}

void Program::broken() {
  if (generation == nullptr) return;
  if (!in_place())
    return fail(1, "RuntimeError: Connection closed by peer", world_.random.below(50));
  leave_generation(false);
  ask_for_generation("lost a peer");
}

void Program::arrive(Collective collective) {
  if (generation->arrived++ > 0 && generation->collective != collective && !generation->broken)
    world_.fail("the members of generation {} are in different collectives", generation->number);
  generation->collective = collective;
  generation->stop |= stop_;
  generation->regroup |= regroup_ != 0 && regroup_ == generation->number;
  generation->try_to_complete();
}

void Program::complete_soon(const Result& result) {
  result_ = result;
  const Ms time = result.collective == Collective::step      ? world_.scenario.step_time
                  : result.collective == Collective::barrier ? 0
                                                             : 100;
  after(time + world_.random.below(40), &Program::complete);
}

void Program::complete() {
  switch (result_.collective) {
    case Collective::join:
      return joined();
    case Collective::step:
      world_.oracle.commits(*this, ++step);
      if (world_.scenario.rescued()) return finish_kept_step();
      stopping_ = result_.stop;
      regrouping_ = result_.regroup;
      if (rank == 0 && world_.scenario.reports_steps())
        agent_.tell(protocol::Stepped{.step = step, .total = world_.scenario.steps});
      if (rank == 0 && step % world_.scenario.save_every == 0) save();
      return go_on();
    case Collective::save:
      if (rank != 0 || save()) return arrive(Collective::barrier);
      if (step == world_.scenario.steps && in_place()) agent_.tell(protocol::Failed{"cannot save"});
      return fail(1, "cannot write the checkpoint", 0);
    case Collective::barrier:
      break;
  }
  leave_generation(true);
  step < world_.scenario.steps && !stopping_ ? ask_for_generation("") : leave_loop();
}

void Program::joined() {
  if (world_.scenario.reports_steps() && result_.from_checkpoint) {
    if (result_.step == 0 && known_saved_ > 0) {
      agent_.tell(protocol::Failed{"the checkpoints have vanished"});
      return fail(exit_bad_input, "the checkpoints have vanished", 0);
    }
    if (result_.step > 0 && rank == 0) agent_.tell(protocol::Resumed{result_.step});
  }
  step = result_.step;
  world_.oracle.takes_up(*this, step);
  has_state = true;
  stopping_ = result_.stop;
  world_.trace("member {} is rank {} of {} in generation {}, at step {}", member, rank,
               generation->members.size(), generation->number, step);
  if (world_.scenario.rescued()) return begin_kept_loop();
  if (world_.scenario.reports_steps()) agent_.tell(protocol::Joined{generation->number, step});
  go_on();
}

void Program::begin_kept_loop() {
  first_step_ = step;
  if (step == world_.scenario.steps) {
    leave_generation(true);
    return leave_loop();
  }
  if (rank == 0)
    agent_.tell(
        protocol::LoopBegan{0, step, world_.scenario.steps, result_.from_checkpoint && step > 0});
  arrive(Collective::step);
}

void Program::finish_kept_step() {
  const Scenario& scenario = world_.scenario;
  if (rank == 0) agent_.tell(protocol::Stepped{.step = step, .total = scenario.steps});
  const bool last_rank = rank == size_ - 1;
  if (last_rank && step % scenario.save_every == 0 && world_.save(node(), step))
    agent_.tell(protocol::Saved{step});
  if (step == scenario.steps) {
    agent_.hold(step);
    leave_generation(true);
    if (rank == 0) agent_.tell(protocol::LoopEnded{});
    return leave_loop();
  }
  // Each rank has its turn, so that no one of them has all the errors.
  if (step - first_step_ == scenario.raises_after && rank == attempt % size_) {
    world_.oracle.raises(*this);
    return crash(false);
  }
  arrive(Collective::step);
}

void Program::go_on() {
  // Shards pass from one set of ranks to the next through a checkpoint.
  const bool sharded = world_.scenario.program == ProgramKind::sharded;
  if (stopping_ || step == world_.scenario.steps || (regrouping_ && sharded))
    return arrive(Collective::save);
  if (!regrouping_) return arrive(Collective::step);
  leave_generation(true);
  ask_for_generation("");
}

bool Program::save() {
  if (!world_.save(node(), step)) return false;
  known_saved_ = step;
  if (world_.scenario.reports_steps() && step > 0) agent_.tell(protocol::Saved{step});
  return true;
}

void Program::leave_loop() {
  const Scenario& scenario = world_.scenario;
  const bool finished = step == scenario.steps;
  if (scenario.reports_steps() && !scenario.job.train) agent_.tell(protocol::Concluded{});
  left_loop_ = !scenario.job.train;
  if (finished) world_.oracle.loop_is_finished();
  // A script that has saved on a warning may well exit with 0.
  if (!finished)
    return exit(Death::by_itself, {.code = scenario.reports_steps() ? exit_resumable : 0});
  // Where the chief decides, the others serve until they are told to stop.
  if (scenario.job.success == "all" || rank == 0)
    after(world_.random.below(scenario.job.train ? 20 : 1000), &Program::finish);
}

void Program::finish() {
  if (rank == 0 || world_.scenario.job.train) world_.oracle.work_is_done();
  exit(Death::by_itself, {});
}

void Program::fail(int code, std::string last_line, Ms delay) {
  if (world_.scenario.rescued() && has_state) agent_.hold(step);
  failing_ = true;
  world_.oracle.loses_state(*this, Death::by_fault);
  has_state = false;
  if (generation != nullptr) generation->break_for(this, true);
  if (world_.random.chance(50)) agent_.tell(protocol::Died{});
  world_.clock.after(delay, [this, code, line = std::move(last_line)] {
    if (alive_) exit(Death::by_fault, {.code = code, .last_lines = {line}});
  });
}

void Program::crash(bool fatal) {
  if (fatal) agent_.tell(protocol::Failed{"bad input"});
  fail(fatal ? exit_bad_input : 1, "ValueError: the real bug", world_.random.below(1500));
}

void Program::break_link() {
  generation->break_for(this, true);
  after(world_.random.between(1, 300), &Program::broken);
}

void Program::freeze() {
  stuck_ = true;
  world_.clock.after(Duration(world_.scenario.job.restart.silence).count(), [this] {
    if (alive_) exit(Death::by_fault, {.signal = SIGKILL, .frozen = true});
  });
}

void Program::terminate(Death how) {
  if (world_.scenario.rescued()) {
    if (how == Death::by_lease) return kill(how);
    return hand_over_and_die(how, SIGKILL, 200);
  }
  if (std::exchange(terminating_, true)) return;
  if (in_place() || (healthy() && (!handles_warning_ || left_loop_)))
    return kill(how, in_place() ? SIGKILL : SIGTERM);
  stop_ = true;
  world_.clock.after(spec::Restart::time_to_terminate.count(), [this, how] { kill(how); });
}

void Program::kill(Death how, int signal) {
  if (alive_) exit(how, {.signal = signal});
}

void Program::exit(Death how, protocol::Exited exit) {
  world_.trace("member {} ends at step {}, with status {} and signal {}", member, step, exit.code,
               exit.signal);
  world_.oracle.loses_state(*this, how);
  alive_ = has_state = false;
  if (generation != nullptr) generation->break_for(this, how != Death::with_its_node);
  exit.member = member;
  agent_.program_ended(std::move(exit));
}

}  // namespace sgang::simulation
