#include "scenario.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace sgang::simulation {
namespace {

struct KindOfFault {
  std::string_view name;
  int weight;
};
constexpr std::array<KindOfFault, static_cast<size_t>(FaultKind::number_of_kinds)> kinds_of_fault{{
    {"kill", 12},
    {"crash", 8},
    {"fatal", 2},
    {"freeze", 3},
    {"hang", 3},
    {"kill agent", 5},
    {"kill node", 7},
    {"cut node", 7},
    {"break link", 3},
    {"takeover", 12},
    {"preempt", 8},
    {"preempt joiner", 3},
    {"slow Slurm", 4},
    {"failing Slurm", 4},
    {"full home", 4},
    {"full checkpoint disk", 1},
    {"lose checkpoints", 1},
    {"scancel", 1},
    {"cancel", 2},
    {"suspend", 5},
    {"resume", 3},
    {"scale", 5},
}};

// Each schedule has only some kinds, so that the rare combinations of them come up too.
std::vector<Fault> draw_faults(Random& random, Ms span) {
  std::vector<FaultKind> pool;
  for (int chosen = random.between(1, 6); chosen > 0; --chosen) {
    int weight = random.below(100);
    size_t kind = 0;
    while (weight >= kinds_of_fault[kind].weight) {
      weight -= kinds_of_fault[kind].weight;
      kind = (kind + 1) % kinds_of_fault.size();
    }
    pool.push_back(static_cast<FaultKind>(kind));
  }
  std::vector<Fault> faults;
  Ms time = random.below(span);
  for (int left = random.between(1, 8); left > 0; --left) {
    faults.push_back({time, pool[random.below(pool.size())], random.between(300, 15'000)});
    // Mostly before the recovery from the last is over.
    constexpr std::array gaps{5, 60, 600, 3000, 6000, 12'000};
    time += random.below(gaps[random.below(gaps.size())]);
  }
  return faults;
}

}  // namespace

std::string_view name_of(FaultKind kind) { return kinds_of_fault[static_cast<size_t>(kind)].name; }

Scenario Scenario::draw(Random& random) {
  using enum ProgramKind;
  constexpr std::array programs{engine, engine,  engine,         sharded, run,
                                run,    run,     restarting_run, horovod, plain,
                                plain,  rescued, rescued,        rescued};
  Scenario drawn;
  drawn.program = programs[random.below(programs.size())];
  drawn.steps = random.between(5, 14);
  drawn.save_every = random.between(2, 12);
  drawn.step_time = random.between(200, 900);

  spec::JobSpec& job = drawn.job;
  job.name = "job";
  const int per_node = random.chance(25) ? 2 : 1;
  const int most = random.between(1, per_node == 1 ? 4 : 2);
  const int least = drawn.in_place() && random.chance(60) ? random.between(1, most) : most;
  job.roles = {
      {.min_replicas = least * per_node, .max_replicas = most * per_node, .per_node = per_node}};
  drawn.nodes = most + random.between(1, 3);
  drawn.nodes_at_first = random.between(least, most);
  if (drawn.program <= sharded) {
    job.train.emplace();
    if (drawn.program == sharded) job.train->strategy = engine::StrategyKind::zero1;
    if (drawn.program == sharded && random.chance(50)) {
      job.train->strategy = engine::StrategyKind::ps;
      job.roles.push_back({.name = std::string(engine::server_role), .per_node = 1});
      ++drawn.nodes;
    }
  } else if (drawn.reports_steps() && (job.elastic() || random.chance(50))) {
    job.stepping.emplace();
  } else if (drawn.program == run) {
    drawn.staged = random.chance(40);
  } else if (drawn.rescued()) {
    if (random.chance(30)) job.stepping.emplace();
    if (random.chance(15)) drawn.raises_after = random.between(1, 3);
  } else if (drawn.program == plain && random.chance(20)) {
    job.success = "worker-0";
  }
  if (random.chance(20)) job.setup = "true";
  if (random.chance(20)) job.teardown = "true";
  job.restart.max = random.chance(50) ? 20 : random.between(0, 3);
  if (random.chance(10))
    job.restart.policy =
        random.chance(50) ? spec::RestartPolicy::never : spec::RestartPolicy::exit_code;
  if (random.chance(3)) job.deadline = spec::Seconds(random.between(3, 30));
  job.restart.silence = spec::Seconds(4);
  job.restart.stall = spec::Seconds(10);
  job.restart.grace = spec::Seconds(15);
  job.restart.requeue = 50;
  job.policy.poll = spec::Seconds(10);

  drawn.pmix = random.chance(50);
  drawn.time_limit = random.chance(15) ? random.between(16, 30) * 1000 : 300'000;
  drawn.grace_time = random.chance(50) ? 0 : random.between(3, 25) * 1000;
  drawn.kill_wait = random.chance(85) ? 30'000 : 1000;
  drawn.preemption_requeues = random.chance(75);
  drawn.steps_start_in_grace = random.chance(70);
  drawn.cut_nodes_keep_the_disk = random.chance(50);
  drawn.commands_see_the_lock = random.chance(70);
  drawn.faults = draw_faults(random, 2500 + drawn.step_time * static_cast<Ms>(drawn.steps));
  return drawn;
}

std::string Scenario::text() const {
  constexpr std::array names{"engine",  "sharded engine", "sgang.Run",     "restarting sgang.Run",
                             "Horovod", "plain command",  "rescued script"};
  const spec::Role& workers = job.roles.front();
  return fmt::format(
      "{} on {} to {} workers, {} to a node, and {} servers; {} steps, saved every {}; restart.max "
      "{}; success {}; {} nodes; time limit {} ms, GraceTime {} ms, KillWait {} ms, PreemptMode "
      "{}; "
      "cut nodes {} the disk",
      names[static_cast<size_t>(program)], workers.min_replicas, workers.max_replicas,
      workers.per_node, job.servers(), steps, save_every, job.restart.max, job.success, nodes,
      time_limit, grace_time, kill_wait, preemption_requeues ? "REQUEUE" : "CANCEL",
      cut_nodes_keep_the_disk ? "keep" : "lose");
}

}  // namespace sgang::simulation
