#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/fallback.h"
#include "world.h"

namespace sgang::simulation {
namespace {

SharedMessage shared(protocol::Message message) {
  return std::make_shared<const protocol::Message>(std::move(message));
}

}  // namespace

Agent::Agent(World& world, BatchJob& job, Keeper& keeper, int node, uint64_t launch, uint64_t task)
    : world_(world),
      job_(job),
      run_(job.run),
      restarts_(job.restarts),
      keeper_(keeper),
      node_(node),
      hello_{.launch = launch, .task = task, .endpoint = {.node = world.network[node].name}},
      lease_(world.now().time) {
  job.tasks.push_back(this);
  world.clock.after(world.random.between(5, 60), [this] { call(); });
  world.clock.after(1000, [this] { beat(); });
}

void Agent::start_joiner(World& world, BatchJob& job) {
  if (world.disk.contact == nullptr) return world.slurm.script_ended(job, exit_failure);
  world.agents.emplace_back(world, job, *world.disk.contact, job.nodes.front(), 0, job.id);
}

void Agent::call() {
  if (!alive_ || (leaving_ && !saving_)) return;
  if (!keeper_.alive() || !world_.network.joins(node_, keeper_.node()))
    return world_.clock.after(500, [this] { call(); });
  link_ = &world_.network.connect(*this, keeper_);
  keeper_.accept(*link_);
  send(shared(hello_));
  if (warned_) send(shared(protocol::Warned{}));
  for (const protocol::Message& message : replay_.messages()) send(shared(message));
  lease_.connected();
  send_beat();
}

void Agent::send(SharedMessage message) {
  if (link_ != nullptr) link_->to_supervisor(std::move(message));
}

void Agent::tell(protocol::Message message) {
  replay_.sent(message);
  send(shared(std::move(message)));
}

void Agent::send_beat() {
  const uint64_t step = program_ != nullptr ? program_->step : 0;
  if (!beat_ || std::get<protocol::Beat>(*beat_).step != step ||
      std::get<protocol::Beat>(*beat_).saving != saving_)
    beat_ = shared(protocol::Beat{.step = step, .saving = saving_});
  send(beat_);
  lease_.beat_sent(world_.now().time);
}

void Agent::beat() {
  if (!alive_ || lapsed_) return;
  const spec::Restart& restart = world_.scenario.job.restart;
  const Ms left =
      std::chrono::ceil<Duration>(lease_.start() + restart.lease() - world_.now().time).count();
  if (!leaving_ && left <= 0) {
    world_.trace("the agent on n{} has lost its supervisor", node_);
    lapsed_ = true;
    send(nullptr);
    link_ = nullptr;
    return leave(Death::by_lease);
  }
  send_beat();
  const Ms interval = restart.beat_interval().count();
  world_.clock.after(leaving_ ? interval : std::min(interval, left), [this] { beat(); });
}

void Agent::receive(Link& link, const SharedMessage& message) {
  if (!alive_ || &link != link_) return;
  if (!message) {
    link_ = nullptr;
    return world_.clock.after(world_.random.below(100), [this] { call(); });
  }
  has_heard_ = true;
  if (std::holds_alternative<protocol::Beat>(*message)) return lease_.beat_answered();
  replay_.received(*message);
  if (const auto* const start = std::get_if<protocol::Start>(&*message)) {
    if (program_ != nullptr) world_.fail("an agent was told to start a second program");
    hello_.member = start->member;
    program_ = &world_.programs.emplace_back(world_, *this, *start);
    tell(protocol::Started{start->member, static_cast<int>(world_.programs.size())});
  } else if (std::holds_alternative<protocol::Release>(*message)) {
    saving_ = world_.scenario.rescued();
    leave(Death::by_supervisor);
  } else if (program_ != nullptr) {
    program_->receive(*message);
  }
}

void Agent::leave(Death how) {
  leaving_ = true;
  if (program_ != nullptr) return program_->terminate(how);
  if (saving_) return save_and_leave();
  lapsed_ && !warned_ && has_heard_ ? fall_back() : exit();
}

void Agent::save_and_leave() {
  if (held_step_ <= world_.disk.checkpoint && !writing_) {
    if (held_step_ > 0) tell(protocol::Saved{world_.disk.checkpoint});
    return exit();
  }
  if (std::exchange(writing_, true)) return;
  // Sometimes for longer than a drain would wait by itself.
  world_.clock.after(world_.random.below(world_.random.chance(15) ? 14'000 : 500), [this] {
    if (!alive_) return;
    if (world_.save(node_, held_step_)) tell(protocol::Saved{held_step_});
    exit();
  });
}

void Agent::program_ended(protocol::Exited exit) {
  program_ = nullptr;
  if (!alive_) return;
  tell(std::move(exit));
  if (leaving_) leave(Death::by_supervisor);
}

void Agent::terminate_soon() {
  world_.clock.after(world_.random.below(20), [this] {
    if (!alive_) return;
    if (falling_back_ != nullptr) {
      stop_falling_back_ = true;
      return;
    }
    if (!std::exchange(warned_, true)) send(shared(protocol::Warned{}));
    if (program_ != nullptr) program_->warn();
  });
}

void Agent::fall_back() {
  falling_back_ = &world_.spawn([this](Fiber& fiber) {
    const spec::JobSpec& spec = world_.scenario.job;
    Access access(world_, fiber, node_);
    std::optional<queue::Fallback::Allocation> own;
    if (hello_.launch != 0) own = {{job_.id}, restarts_};
    queue::Fallback fallback(access, spec, own);
    const Ms deadline = world_.clock.now() + queue::Fallback::patience(spec).count();
    for (bool done = false; !stop_falling_back_ && world_.clock.now() < deadline;) {
      queue::failure_of([&] { done = fallback.attempt(); });
      if (done) break;
      fiber.sleep(queue::Fallback::interval(spec).count());
    }
    falling_back_ = nullptr;
    exit();
  });
}

void Agent::kill(Death how) {
  if (!alive_) return;
  if (how == Death::by_supervisor) world_.oracle.agent_is_ended(*this);
  if (how == Death::with_its_node) link_ = nullptr;
  alive_ = false;
  if (program_ != nullptr) program_->kill(how);
  if (falling_back_ != nullptr) falling_back_->kill();
  if (how != Death::with_its_node) exit();
}

void Agent::exit() {
  alive_ = false;
  send(nullptr);
  link_ = nullptr;
  if (job_.run != run_) return;
  if (hello_.launch != 0) keeper_.task_ended(hello_.launch);
  world_.slurm.task_ended(job_);
}

}  // namespace sgang::simulation
