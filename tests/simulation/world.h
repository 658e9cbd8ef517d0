#pragma once

#include <fmt/core.h>

#include "agent.h"
#include "base/error.h"
#include "disk.h"
#include "keeper.h"
#include "oracle.h"
#include "slurm.h"
#include "user.h"

namespace sgang::simulation {

// A promise that a schedule has seen broken. It is no Error, which sgang's own code would handle.
struct Violation : std::logic_error {
  using std::logic_error::logic_error;
};

// One schedule: a job from its submission to its end.
struct World {
  static constexpr int64_t epoch_ms = 1'900'000'000'000;

  World(uint64_t seed, bool traced) : tracing(traced), random(seed) {}
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // Throws Violation.
  store::State run();

  bool tracing;
  Random random;
  Scenario scenario = Scenario::draw(random);
  Scheduler clock;
  Network network{*this, scenario.nodes};
  Slurm slurm{*this};
  Disk disk;
  Oracle oracle{*this};
  User user{*this};
  // All that there have been, the dead too.
  std::deque<Keeper> keepers;
  std::deque<Agent> agents;
  std::deque<Program> programs;
  std::deque<Generation> generations;
  std::deque<Fiber> fibers;
  int faults_inflicted = 0;

  int64_t unix_ms() const { return epoch_ms + clock.now(); }
  supervisor::Now now() const { return {supervisor::Time(Duration(clock.now())), unix_ms()}; }
  Fiber& spawn(std::function<void(Fiber&)> body) {
    return fibers.emplace_back(clock, std::move(body));
  }

  bool reaches_disk(int node) const { return network.up(node) || scenario.cut_nodes_keep_the_disk; }
  bool home_is_full() const { return clock.now() < disk.home_full_until; }
  // False if the checkpoint cannot be written.
  bool save(int node, uint64_t step);
  void record(const store::Status& status);
  void record_has_changed();

  template <typename... Args>
  void trace(fmt::format_string<Args...> format, Args&&... args) const {
    if (tracing)
      fmt::print("{:9.3f} {}\n", static_cast<double>(clock.now()) / 1000,
                 fmt::format(format, std::forward<Args>(args)...));
  }
  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    throw Violation(fmt::format(format, std::forward<Args>(args)...));
  }
};

// Does it to a victim drawn at random. False if there is none.
bool inflict(World& world, const Fault& fault);

}  // namespace sgang::simulation
