#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/commands.h"
#include "launcher/queue/state/move.h"
#include "world.h"

namespace sgang::simulation {

namespace action = supervisor::action;
namespace event = supervisor::event;

// As SGANG_OUTAGE_SECONDS.
constexpr Ms longest_outage = 8000;

Keeper::Keeper(World& world, BatchJob& job)
    : world_(world), job_(job), node_(job.nodes.front()), nodes_(job.nodes) {
  const spec::JobSpec& spec = world.scenario.job;
  const int nodes = static_cast<int>(nodes_.size());
  allocation_ = {.id = {job.id},
                 .batch_host = world.network[node_].name,
                 .nodes = nodes,
                 .ranks = (nodes - spec.servers()) * spec.roles.front().per_node + spec.servers(),
                 .slurm_restarts = job.restarts};
  waiting_ = &world.spawn([this](Fiber& fiber) {
    Access access(world_, fiber, node_);
    bool own = false;
    queue::failure_of([&] { own = queue::is_own_batch_job(access, allocation_.id); });
    waiting_ = nullptr;
    if (!own) return exit(exit_failure);
    world_.disk.lock = this;
    after(world_.random.below(100), [this] { start_supervisor(); });
  });
}

bool Keeper::superseded() const {
  return world_.disk.claims.contains(job_.id) || world_.disk.batch_job != allocation_.id;
}

void Keeper::after(Ms delay, std::function<void()> work) {
  world_.clock.after(delay, [this, life = life_, work = std::move(work)] {
    if (life == life_) work();
  });
}

void Keeper::start_supervisor() {
  if (!world_.reaches_disk(node_)) return after(1000, [this] { start_supervisor(); });
  world_.trace("a supervisor starts in job {}", job_.id);
  request_ = world_.disk.request;
  core_ = std::make_unique<supervisor::Core>(
      world_.scenario.job, allocation_,
      supervisor::Core::Recorded{world_.disk.status, request_, {}}, snapshot_, world_.now());
  post(last_signal_ != 0 ? supervisor::Event(event::Signalled{last_signal_}) : event::Tick{});
  for (Link* link : links_) link->resume();
  read_record(false);
}

void Keeper::end_supervisor() {
  ++life_;
  core_.reset();
  events_.clear();
  sruns_.clear();
  for (Fiber* thread : std::exchange(threads_, {})) thread->kill();
  next_turn_ = -1;
  requests_ = 0;
  exit_code_.reset();
  unwritten_.reset();
  failing_since_.reset();
  doomed_ = flush_ = outage_ = retrying_ = told_superseded_ = false;
}

void Keeper::kill_supervisor() {
  if (!core_) return;
  if (!doomed_ && world_.random.chance(60)) {
    doomed_ = true;
    return;
  }
  world_.trace("the supervisor dies");
  world_.oracle.supervisor_died();
  end_supervisor();
  std::erase_if(links_, [](Link* link) {
    if (link->accepted) link->close_at_supervisor();
    return link->accepted;
  });
  after(world_.random.between(5, 200), [this] { start_supervisor(); });
}

void Keeper::kill(bool with_node) {
  if (!alive_) return;
  world_.oracle.keeper_was_killed();
  if (!with_node) return exit(128 + 9);
  alive_ = false;
  if (waiting_ != nullptr) waiting_->kill();
  end_supervisor();
}

void Keeper::exit(int code) {
  world_.trace("the script of job {} exits with {}", job_.id, code);
  alive_ = false;
  if (waiting_ != nullptr) waiting_->kill();
  end_supervisor();
  for (Link* link : std::exchange(links_, {})) link->close_at_supervisor();
  world_.slurm.script_ended(job_, code);
}

void Keeper::signal(int number) {
  if (!alive_) return;
  // The script has yet to become the keeper.
  if (waiting_ != nullptr) return kill(false);
  last_signal_ = number;
  if (core_) post(event::Signalled{number});
}

void Keeper::receive(Link& link, const SharedMessage& message) {
  if (!message) {
    link.close_at_supervisor();
    std::erase(links_, &link);
    if (link.accepted) post(event::Disconnected{link.id()});
  } else if (std::exchange(link.accepted, true)) {
    post(event::Received{link.id(), *message});
  } else {
    const auto& hello = std::get<protocol::Hello>(*message);
    post(event::Connected{link.id(), hello, "host"});
  }
}

void Keeper::post(supervisor::Event event) {
  events_.push_back(std::move(event));
  const Ms soon = world_.clock.now() + world_.random.below(3);
  if (next_turn_ >= 0 && next_turn_ <= soon + 2) return;
  next_turn_ = soon;
  world_.clock.after(soon - world_.clock.now(), [this] { turn(); });
}

void Keeper::turn() {
  const Ms now = world_.clock.now();
  if (now != next_turn_) return;
  const supervisor::Now time = world_.now();
  for (const supervisor::Event& event : events_) core_->handle(event, time);
  events_.clear();
  core_->handle(event::Tick{}, time);
  supervisor::SnapshotChanges changes = core_->take_changes();
  core_->take_actions(actions_);

  // It dies in a turn that changes something: before it has stored that, or after some actions.
  const bool dies = doomed_ && !changes.empty();
  const int last = dies ? world_.random.between(-1, static_cast<int>(actions_.size())) : INT32_MAX;
  if (last >= 0 && !changes.empty())
    std::move(changes).apply_to(snapshot_ ? *snapshot_ : snapshot_.emplace());
  next_turn_ = -1;
  for (int i = 0; i < std::min<int>(last, std::ssize(actions_)); ++i)
    std::visit([this](const auto& action) { act(action); }, actions_[i]);
  if (dies) return kill_supervisor();

  const auto busy = [](const Fiber* thread) { return !thread->done(); };
  if (exit_code_ && requests_ == 0 && std::ranges::none_of(threads_, busy))
    return exit(*exit_code_);
  const supervisor::Time wake_at = exit_code_ ? time.time + 50ms : core_->wake_at();
  if (next_turn_ >= 0 || wake_at == supervisor::Time::max()) return;
  next_turn_ = now + std::max<Ms>(std::chrono::ceil<Duration>(wake_at - time.time).count(), 1);
  world_.clock.after(next_turn_ - now, [this] { turn(); });
}

Link* Keeper::link_of(supervisor::AgentId agent) {
  const auto found = std::ranges::find(links_, agent, &Link::id);
  return found != links_.end() ? *found : nullptr;
}

void Keeper::act(const action::Send& send) {
  if (Link* const link = link_of(send.agent)) link->to_agent(send.message);
}

void Keeper::act(const action::StartProgram& order) {
  act(action::Send{order.agent, std::make_shared<const protocol::Message>(*order.start)});
}

void Keeper::act(const action::Drop& drop) {
  if (Link* const link = link_of(drop.agent)) {
    link->close_at_supervisor();
    std::erase(links_, link);
  }
}

// The command that makes a request outlives the supervisor that started it.
void Keeper::ask_slurm(std::function<void()> effect, std::function<void(bool)> then) {
  const Slurm::Fate fate = world_.slurm.fate_of_request(node_);
  if (fate.takes_effect) world_.clock.after(fate.before, std::move(effect));
  ++requests_;
  after(fate.before + fate.after, [this, answered = fate.answered, then = std::move(then)] {
    --requests_;
    if (then) then(answered);
  });
}

void Keeper::in_background(std::function<void(Fiber&)> work) {
  threads_.push_back(&world_.spawn(std::move(work)));
}

void Keeper::start_step(uint64_t launch, const std::vector<int>& nodes) {
  sruns_.insert(launch);
  const Slurm::Fate fate = world_.slurm.fate_of_request(node_);
  const Ms delay = fate.before + fate.after + world_.random.between(20, 200);
  world_.clock.after(delay, [this, launch, nodes, life = life_, answered = fate.answered] {
    if (!alive_ || (life == life_ && !sruns_.contains(launch))) return;
    const auto fail = [this, launch](Ms time) {
      after(time, [this, launch] {
        if (sruns_.erase(launch) > 0) post(event::SrunEnded{launch, "exited with status 1"});
      });
    };
    const auto in_job = [this](int node) { return std::ranges::count(job_.nodes, node) > 0; };
    if (!answered || job_.state != BatchJob::State::running ||
        (job_.preempted && !world_.scenario.steps_start_in_grace) ||
        !std::ranges::all_of(nodes, in_job)) {
      if (!answered) world_.oracle.slurm_held_up_the_job();
      return fail(0);
    }
    // One node that does not answer aborts the whole step.
    const bool aborts =
        !std::ranges::all_of(nodes, [this](int node) { return world_.network.up(node); });
    for (size_t task = 0; task < nodes.size(); ++task) {
      if (!world_.network.up(nodes[task])) continue;
      Agent& agent = world_.agents.emplace_back(world_, job_, *this, nodes[task], launch, task);
      if (aborts) world_.clock.after(2000, [&agent] { agent.kill(Death::by_slurm); });
    }
    if (aborts) world_.oracle.slurm_held_up_the_job();
    if (aborts) fail(world_.random.between(1900, 2500));
  });
}

void Keeper::task_ended(uint64_t launch) {
  const bool others = std::ranges::any_of(job_.tasks, [&](const Agent* task) {
    return task->launch() == launch && (task->alive() || world_.network[task->node()].dead);
  });
  if (others || !sruns_.contains(launch)) return;
  after(world_.random.between(5, 50), [this, launch] {
    if (sruns_.erase(launch) > 0) post(event::SrunEnded{launch, "exited with status 0"});
  });
}

void Keeper::act(const action::Launch& launch) {
  const spec::JobSpec& spec = world_.scenario.job;
  std::vector<int> nodes;
  for (int task = 0; task < allocation_.ranks - spec.servers(); ++task)
    nodes.push_back(nodes_[task / spec.roles.front().per_node]);
  if (spec.servers() > 0) nodes.push_back(nodes_.back());
  world_.trace("srun for launch {}", launch.launch);
  ++launches_of_all;
  start_step(launch.launch, nodes);
}

void Keeper::act(const action::LaunchOne& launch) {
  world_.trace("srun for rank {} on {}", launch.rank, launch.node);
  start_step(launch.launch, {Network::number_of(launch.node)});
}

void Keeper::act(const action::EndLaunches&) {
  for (Agent* task : std::vector(job_.tasks)) {
    if (sruns_.contains(task->launch()) && world_.network.joins(node_, task->node()))
      world_.clock.after(10, [task] { task->kill(Death::by_supervisor); });
  }
  sruns_.clear();
}

void Keeper::act(const action::ProbeNodes&) {
  const Slurm::Fate fate = world_.slurm.fate_of_request(node_);
  after(fate.before + fate.after + 200, [this, answered = fate.answered] {
    event::NodesProbed probed;
    for (const int node : job_.nodes) {
      if (answered && !world_.network.up(node)) probed.dead.push_back(world_.network[node].name);
    }
    post(std::move(probed));
  });
}

void Keeper::act(const action::QueryJob&) {
  const auto info = std::make_shared<slurm::JobInfo>();
  ask_slurm([this, info] { *info = world_.slurm.query(job_.id); },
            [this, info](bool answered) {
              world_.trace("squeue: {}", answered ? info->state : "no answer");
              post(event::JobQueried{answered ? std::optional(*info) : std::nullopt, answered});
            });
}

void Keeper::act(const action::KeepNodes& keep) {
  ask_slurm(
      [this, nodes = keep.nodes, run = job_.run] {
        if (job_.run == run) world_.slurm.keep_only(job_, nodes);
      },
      {});
}

void Keeper::act(const action::SubmitJoiners& submit) {
  if (world_.home_is_full() || !world_.reaches_disk(node_))
    return post(event::JoinersSubmitted{.error = "cannot write its script"});
  if (std::ssize(submit.avoided) >= world_.network.size())
    return post(event::JoinersSubmitted{.error = "Requested node configuration is not available"});
  world_.disk.contact = this;
  const auto array = std::make_shared<uint64_t>();
  ask_slurm(
      [this, submit, array] { *array = world_.slurm.submit_joiners(submit.count, submit.avoided); },
      [this, array](bool answered) {
        post(event::JoinersSubmitted{*array, answered ? "" : "Socket timed out"});
      });
}

void Keeper::act(const action::CountJoiners& count) {
  const auto waiting = std::make_shared<int>();
  ask_slurm([this, count, waiting] { *waiting = world_.slurm.count_waiting(count.arrays); },
            [this, waiting](bool answered) {
              post(event::JoinersCounted{answered ? std::optional(*waiting) : std::nullopt});
            });
}

void Keeper::act(const action::CancelJoiners& cancel) {
  ask_slurm(
      [this, cancel] {
        for (const uint64_t array : cancel.arrays)
          world_.slurm.cancel_array(array, cancel.only_waiting);
      },
      {});
}

void Keeper::act(const action::Prepare&) {
  const Scenario& scenario = world_.scenario;
  after(world_.random.below(scenario.job.has_setup() ? 2000 : 20),
        [this] { post(event::Prepared{.mpi = world_.scenario.pmix ? "pmix" : "none"}); });
}

void Keeper::act(const action::TearDown& order) {
  const bool runs_hook = store::has_ended(order.state) && !world_.scenario.job.teardown.empty();
  after(world_.random.below(runs_hook ? 2000 : 20), [this] { post(event::TornDown{}); });
}

void Keeper::act(const action::Log& log) {
  world_.trace("sgang: {}", log.text);
  world_.oracle.noted(log.text);
}

void Keeper::act(const action::Publish& publish) {
  flush_ |= publish.flush;
  unwritten_ = core_->status();
  unwritten_->boot_id = "host";
  write_record();
}

void Keeper::write_record() {
  const Ms now = world_.clock.now();
  const bool reached = world_.reaches_disk(node_);
  const bool claimed = reached && world_.disk.claims.contains(job_.id);
  if (claimed || (reached && !world_.home_is_full())) {
    if (!claimed) world_.record(*unwritten_);
    failing_since_.reset();
  } else {
    failing_since_ = failing_since_.value_or(now);
    if (!std::exchange(retrying_, true)) {
      after(500, [this] {
        retrying_ = false;
        if (failing_since_) write_record();
      });
    }
  }
  const bool outage = failing_since_ && now - *failing_since_ < longest_outage;
  if (std::exchange(outage_, outage) != outage) post(event::RecordOutage{outage});
  if (outage || !std::exchange(flush_, false)) return;
  if (failing_since_) world_.oracle.verdict_was_not_recorded();
  post(event::Flushed{!failing_since_});
}

void Keeper::read_record(bool asked_for) {
  if (!core_) return;
  after(world_.random.below(asked_for ? 10 : 250), [this, asked_for] {
    const Disk& disk = world_.disk;
    if (!world_.reaches_disk(node_)) {
      if (asked_for) post(event::RequestRead{request_, true});
      return after(1000, [this] { read_record(false); });
    }
    const bool claimed = disk.claims.contains(job_.id);
    if (claimed && (asked_for || disk.batch_job != allocation_.id) &&
        !std::exchange(told_superseded_, true)) {
      post(event::Superseded{});
    }
    if (std::exchange(request_, disk.request) != disk.request || asked_for)
      post(event::RequestRead{request_, asked_for});
  });
}

void Keeper::act(const action::ReadRequest&) { read_record(true); }

void Keeper::act(const action::ClearSuspendRequest&) {
  in_background([this](Fiber& fiber) {
    Access access(world_, fiber, node_);
    queue::failure_of([&] { queue::clear_suspend_request(access, allocation_.id); });
  });
}

void Keeper::act(const action::ForgetContact&) {
  if (world_.reaches_disk(node_)) world_.disk.contact = nullptr;
}

void Keeper::act(const action::Requeue& requeue) {
  const auto accepted = std::make_shared<bool>();
  ask_slurm(
      [this, requeue, accepted] {
        *accepted = world_.slurm.requeue(job_.id, requeue.hold, requeue.only_if_running);
      },
      [this, accepted](bool answered) {
        post(event::Continued{!answered   ? "Socket timed out"
                              : *accepted ? ""
                                          : "Job is pending execution"});
      });
}

void Keeper::act(const action::Move& move) {
  in_background([this, move, ledger = core_->status().ledger](Fiber& fiber) {
    Access access(world_, fiber, node_);
    const auto failure =
        queue::failure_of([&] { queue::move_job(access, allocation_.id, ledger, move.again); });
    post(event::Continued{failure.value_or("")});
  });
}

void Keeper::act(const action::CancelJob&) {
  in_background([this](Fiber& fiber) {
    Access access(world_, fiber, node_);
    queue::failure_of([&] { access.cancel(access.batch_job().value()); });
  });
}

void Keeper::act(const action::Exit& exit) { exit_code_ = exit.code; }

}  // namespace sgang::simulation
