#include <csignal>

#include "world.h"

namespace sgang::simulation {

using JobPhase = BatchJob::State;

Slurm::Fate Slurm::fate_of_request(int node) {
  Random& random = world_.random;
  const Ms now = world_.clock.now();
  if (!world_.network.up(node)) return {3000, 0, false, false};
  if (now < failing_until) return {random.below(500), random.below(2500), random.chance(25), false};
  const int most = now < slow_until ? 4000 : 25;
  return {random.below(most), random.below(most)};
}

BatchJob& Slurm::add(const std::vector<std::string>& avoided) {
  BatchJob& job = jobs.emplace_back();
  job.id = jobs.size();
  for (const std::string& name : avoided) job.excluded.insert(Network::number_of(name));
  schedule_soon();
  return job;
}

std::optional<uint64_t> Slurm::submit(const queue::Avoid& avoid) {
  const spec::JobSpec& spec = world_.scenario.job;
  const int needed = spec.roles.front().min_replicas / spec.roles.front().per_node + spec.servers();
  if (world_.network.size() - std::ssize(avoid.nodes) < needed) return std::nullopt;
  BatchJob& job = add(avoid.nodes);
  if (avoid.death_ms) {
    job.earliest = *avoid.death_ms - World::epoch_ms + node_timeout;
    world_.clock.after(std::max<Ms>(job.earliest - world_.clock.now(), 0), [this] { schedule(); });
  }
  world_.trace("Slurm has queued job {}, avoiding {} nodes", job.id, avoid.nodes.size());
  return job.id;
}

uint64_t Slurm::submit_joiners(int count, const std::vector<std::string>& avoided) {
  const uint64_t array = jobs.size() + 1;
  for (int i = 0; i < count; ++i) add(avoided).array = array;
  return array;
}

slurm::JobInfo Slurm::query(uint64_t id) const {
  const BatchJob& job = jobs[id - 1];
  const auto in_seconds = [](Ms time) { return (World::epoch_ms + time) / 1000 * 1000; };
  slurm::JobInfo info{
      .own_number = id, .reason = job.held ? "JobHeldUser" : "None", .restarts = job.restarts};
  if (job.preempted) info.preempted_ms = in_seconds(*job.preempted);
  if (!job.nodes.empty()) info.batch_host = world_.network[job.nodes.front()].name;
  switch (job.state) {
    case JobPhase::pending:
      info.state = "PENDING";
      break;
    case JobPhase::running:
      info.state = "RUNNING";
      info.time_limit = spec::Seconds(world_.scenario.time_limit / 1000);
      info.time_left = *info.time_limit - spec::Seconds((world_.clock.now() - job.started) / 1000);
      break;
    case JobPhase::completing:
    case JobPhase::ended:
      // Until its last process has gone, squeue does not show why a job is ending.
      info.state = job.state == JobPhase::ended ? job.outcome : "COMPLETING";
      if (job.outcome == "TIMEOUT") info.reason = "TimeLimit";
      info.end_ms = in_seconds(job.ended);
  }
  return info;
}

void Slurm::cancel(uint64_t id) {
  BatchJob& job = jobs[id - 1];
  if (job.state == JobPhase::running) return terminate(job, "CANCELLED");
  // It has no effect on a job that is ending for good.
  if (job.state == JobPhase::ended || !job.outcome.empty()) return;
  world_.trace("Slurm cancels job {} as it waits", id);
  job.outcome = "CANCELLED";
  job.held = false;
  job.ended = world_.clock.now();
  if (job.state == JobPhase::pending) job.state = JobPhase::ended;
}

void Slurm::cancel_array(uint64_t array, bool only_waiting) {
  for (const BatchJob& job : jobs) {
    if (job.array == array && (!only_waiting || job.state == JobPhase::pending)) cancel(job.id);
  }
}

int Slurm::count_waiting(const std::vector<uint64_t>& arrays) const {
  return static_cast<int>(std::ranges::count_if(jobs, [&](const BatchJob& job) {
    return job.state == JobPhase::pending && std::ranges::count(arrays, job.array) > 0;
  }));
}

void Slurm::hold(uint64_t id, bool held) {
  BatchJob& job = jobs[id - 1];
  if (!job.outcome.empty()) throw Error("Job has already finished");
  world_.trace("Slurm {} job {}", held ? "holds" : "releases", id);
  job.held = held;
  schedule_soon();
}

bool Slurm::requeue(uint64_t id, bool hold, bool only_if_running) {
  BatchJob& job = jobs[id - 1];
  const bool finished = !job.outcome.empty();
  if (job.state != JobPhase::running && !finished) return false;
  if (finished && only_if_running) return true;
  world_.trace("Slurm requeues job {}{}", id, hold ? ", held" : "");
  job.held = hold;
  if (!finished) {
    terminate(job, "");
    return true;
  }
  job.outcome.clear();
  ++job.restarts;
  if (job.state == JobPhase::ended) job.state = JobPhase::pending;
  schedule_soon();
  return true;
}

void Slurm::keep_only(BatchJob& job, const std::vector<std::string>& nodes) {
  if (job.state != JobPhase::running) return;
  const auto goes = [&](int node) {
    return std::ranges::count(nodes, world_.network[node].name) == 0;
  };
  std::erase_if(job.nodes, goes);
  for (Agent* task : std::vector(job.tasks)) {
    if (goes(task->node()) && world_.network.up(task->node())) task->kill(Death::by_supervisor);
  }
  schedule_soon();
}

void Slurm::preempt(BatchJob& job) {
  if (job.state != JobPhase::running || job.preempted) return;
  const Scenario& scenario = world_.scenario;
  const auto act = [this, &job, run = job.run] {
    if (job.state != JobPhase::running || job.run != run) return;
    job.preempted = world_.clock.now();
    terminate(job, world_.scenario.preemption_requeues && job.array == 0 ? "" : "PREEMPTED");
  };
  if (scenario.grace_time == 0) return act();
  // In the grace time only the tasks are signalled.
  job.preempted = world_.clock.now();
  for (Agent* task : job.tasks) {
    if (world_.network.up(task->node())) task->terminate_soon();
  }
  world_.clock.after(scenario.grace_time, act);
}

void Slurm::schedule_soon() {
  if (!std::exchange(scheduling_, true))
    world_.clock.after(world_.random.between(20, 1500), [this] { schedule(); });
}

// It hands out a dead node until it has noticed.
std::vector<int> Slurm::free_nodes_for(const BatchJob& job) const {
  std::vector<int> nodes;
  for (int node = 0; node < world_.network.size(); ++node) {
    const bool taken =
        job.array == 0 && std::ranges::any_of(jobs, [&](const BatchJob& other) {
          const bool holds =
              other.state == JobPhase::running || other.state == JobPhase::completing;
          return holds && other.array == 0 && std::ranges::count(other.nodes, node) > 0;
        });
    if (!taken && !down_.contains(node) && !job.excluded.contains(node)) nodes.push_back(node);
  }
  return nodes;
}

void Slurm::schedule() {
  scheduling_ = false;
  const Scenario& scenario = world_.scenario;
  const spec::Role& workers = scenario.job.roles.front();
  for (BatchJob& job : jobs) {
    if (job.state != JobPhase::pending || job.held || world_.clock.now() < job.earliest) continue;
    std::vector<int> nodes = free_nodes_for(job);
    const int servers = scenario.job.servers();
    const int least = job.array != 0 ? 1 : workers.min_replicas / workers.per_node + servers;
    const int most = job.array != 0 ? 1 : scenario.nodes_at_first + servers;
    if (std::ssize(nodes) < least) continue;
    std::ranges::rotate(nodes, nodes.begin() + world_.random.below(nodes.size()));
    nodes.resize(std::min<size_t>(nodes.size(), most));
    start(job, std::move(nodes));
  }
}

void Slurm::start(BatchJob& job, std::vector<int> nodes) {
  const int host = nodes.front();
  world_.trace("Slurm starts job {} on {} nodes, from n{}", job.id, nodes.size(), host);
  job.state = JobPhase::running;
  job.nodes = std::move(nodes);
  job.started = world_.clock.now();
  job.preempted.reset();
  job.past_kill_wait = false;
  job.keeper = nullptr;
  job.tasks.clear();
  const int run = ++job.run;
  const auto later = [&](Ms delay, const char* outcome) {
    world_.clock.after(delay, [this, &job, run, outcome] {
      if (job.state == JobPhase::running && job.run == run) terminate(job, outcome);
    });
  };
  if (!world_.network.up(host)) {
    // The launch of its script fails.
    world_.oracle.slurm_held_up_the_job();
    return later(5000, "");
  }
  if (job.array != 0) return Agent::start_joiner(world_, job);
  later(world_.scenario.time_limit, "TIMEOUT");
  job.keeper = &world_.keepers.emplace_back(world_, job);
}

void Slurm::terminate(BatchJob& job, std::string outcome) {
  world_.trace("Slurm ends job {}: {}", job.id, outcome.empty() ? "requeued" : outcome);
  job.state = JobPhase::completing;
  job.outcome = std::move(outcome);
  job.ended = world_.clock.now();
  if (job.outcome.empty()) ++job.restarts;
  job.unsignalled = {job.nodes.begin(), job.nodes.end()};
  world_.clock.after(world_.scenario.kill_wait, [this, &job, run = job.run] {
    if (job.state != JobPhase::completing || job.run != run) return;
    job.past_kill_wait = true;
    signal_nodes(job);
  });
  world_.clock.after(world_.random.between(1, 30), [this, &job, run = job.run] {
    if (job.state == JobPhase::completing && job.run == run) signal_nodes(job);
  });
}

void Slurm::signal_nodes(BatchJob& job) {
  for (const int node : job.nodes) {
    if (!world_.network.up(node)) continue;
    const bool first = job.unsignalled.erase(node) > 0;
    if (!first && !job.past_kill_wait) continue;
    if (job.keeper != nullptr && job.keeper->node() == node) {
      // After a grace time the script may have no warning before it is killed.
      const bool warns =
          !job.preempted || world_.scenario.grace_time == 0 || world_.random.chance(50);
      if (job.past_kill_wait) {
        job.keeper->kill(false);
      } else if (warns) {
        job.keeper->signal(SIGTERM);
      }
    }
    for (Agent* task : std::vector(job.tasks)) {
      if (task->node() == node)
        job.past_kill_wait ? task->kill(Death::by_slurm) : task->terminate_soon();
    }
  }
  try_to_complete(job);
}

void Slurm::try_to_complete(BatchJob& job) {
  if (job.state != JobPhase::completing) return;
  const auto in_job = [&](int node) { return std::ranges::count(job.nodes, node) > 0; };
  const bool busy =
      (job.keeper != nullptr && job.keeper->alive()) ||
      std::ranges::any_of(job.tasks,
                          [&](Agent* task) { return task->alive() && in_job(task->node()); }) ||
      std::ranges::any_of(job.nodes, [&](int node) {
        return (job.unsignalled.contains(node) || !world_.network.up(node)) &&
               !down_.contains(node);
      });
  if (busy) return;
  job.state = job.outcome.empty() ? JobPhase::pending : JobPhase::ended;
  if (job.outcome.empty()) job.preempted.reset();
  schedule_soon();
}

void Slurm::script_ended(BatchJob& job, int code) {
  if (job.state == JobPhase::running) return terminate(job, code == 0 ? "COMPLETED" : "FAILED");
  try_to_complete(job);
}

void Slurm::task_ended(BatchJob& job) {
  job.array != 0 ? script_ended(job, 0) : try_to_complete(job);
}

void Slurm::notice_later(int node) {
  world_.clock.after(node_timeout, [this, node] { notice(node); });
}

// A job that has other nodes left goes on, even without its batch host.
void Slurm::notice(int node) {
  world_.trace("Slurm notices that n{} is dead", node);
  down_.insert(node);
  for (BatchJob& job : jobs) {
    const auto is_down = [this](int one) { return down_.contains(one); };
    if (job.state == JobPhase::running && std::ranges::all_of(job.nodes, is_down))
      terminate(job, job.array == 0 ? "" : "NODE_FAIL");
    if (job.state != JobPhase::pending && !job.nodes.empty() && job.nodes.front() != node)
      std::erase(job.nodes, node);
    try_to_complete(job);
  }
  world_.clock.after(20'000, [this, node] {
    world_.trace("n{} has booted", node);
    world_.network.boot(node);
    down_.erase(node);
    node_is_back();
  });
}

void Slurm::node_is_back() {
  for (BatchJob& job : jobs) {
    if (job.state == JobPhase::completing) signal_nodes(job);
  }
  schedule_soon();
}

}  // namespace sgang::simulation
