#include "world.h"

namespace sgang::simulation {
namespace {

template <typename Item, typename Test>
Item* draw(World& world, std::deque<Item>& items, Test test) {
  std::vector<Item*> fit;
  for (Item& item : items) {
    if (test(item)) fit.push_back(&item);
  }
  return fit.empty() ? nullptr : fit[world.random.below(fit.size())];
}

bool harm_program(World& world, FaultKind kind) {
  Program* const victim = draw(world, world.programs, [&](const Program& one) {
    // sgang is told of progress only by programs that take steps, and only once they have begun.
    const bool watched = one.keeper().snapshot()->state.recovery == protocol::Recovery::in_place ||
                         (world.scenario.job.stepping && one.keeper().snapshot()->state.formed);
    return one.healthy() && (kind != FaultKind::break_link || one.generation != nullptr) &&
           (kind != FaultKind::hang ||
            (watched && one.in_loop() && one.step < world.scenario.steps));
  });
  if (victim == nullptr) return false;
  world.trace("FAULT {}: member {}", name_of(kind), victim->member);
  world.oracle.inflicted(kind, victim);
  switch (kind) {
    case FaultKind::kill:
      victim->kill(Death::by_fault);
      break;
    case FaultKind::freeze:
      victim->freeze();
      break;
    case FaultKind::hang:
      victim->hang();
      break;
    case FaultKind::break_link:
      victim->break_link();
      break;
    default:
      victim->crash(kind == FaultKind::fatal);
  }
  return true;
}

bool harm_node(World& world, const Fault& fault) {
  const BatchJob* const job = draw(world, world.slurm.jobs, [](const BatchJob& one) {
    return one.state == BatchJob::State::running;
  });
  const int node = job != nullptr ? job->nodes[world.random.below(job->nodes.size())]
                                  : world.random.below(world.network.size());
  if (!world.network.up(node)) return false;
  world.trace("FAULT {}: n{}", name_of(fault.kind), node);
  world.oracle.inflicted(fault.kind, nullptr);
  fault.kind == FaultKind::kill_node ? world.network.kill(node)
                                     : world.network.cut(node, fault.duration);
  return true;
}

// The faults that need something to strike.
template <typename Item, typename Test, typename Harm>
bool harm_one(World& world, FaultKind kind, std::deque<Item>& items, Test test, Harm harm) {
  Item* const victim = draw(world, items, test);
  if (victim == nullptr) return false;
  world.trace("FAULT {}", name_of(kind));
  world.oracle.inflicted(kind, nullptr);
  harm(*victim);
  return true;
}

}  // namespace

bool inflict(World& world, const Fault& fault) {
  using enum FaultKind;
  const FaultKind kind = fault.kind;
  if (kind <= hang || kind == break_link) return harm_program(world, kind);
  if (kind == kill_node || kind == cut_node) return harm_node(world, fault);
  if (kind == kill_agent) {
    return harm_one(world, kind, world.agents, std::mem_fn(&Agent::alive),
                    [](Agent& agent) { agent.kill(Death::by_fault); });
  }
  if (kind == takeover) {
    return harm_one(world, kind, world.keepers, std::mem_fn(&Keeper::has_supervisor),
                    std::mem_fn(&Keeper::kill_supervisor));
  }
  if (kind == preempt || kind == preempt_joiner) {
    const auto runs = [&](const BatchJob& job) {
      return job.state == BatchJob::State::running && (job.array != 0) == (kind == preempt_joiner);
    };
    return harm_one(world, kind, world.slurm.jobs, runs,
                    [&](BatchJob& job) { world.slurm.preempt(job); });
  }

  if (kind == scale && !world.scenario.job.elastic()) return false;
  world.trace("FAULT {}", name_of(kind));
  world.oracle.inflicted(kind, nullptr);
  const auto prolong = [&](Ms& until) {
    until = std::max(until, world.clock.now() + fault.duration);
  };
  switch (kind) {
    case slow_slurm:
      prolong(world.slurm.slow_until);
      break;
    case failing_slurm:
      prolong(world.slurm.failing_until);
      break;
    case full_home:
      prolong(world.disk.home_full_until);
      break;
    case full_checkpoints:
      prolong(world.disk.checkpoints_full_until);
      break;
    case lose_checkpoints:
      world.disk.checkpoint = 0;
      break;
    case scancel:
      world.slurm.cancel(world.disk.batch_job->number);
      break;
    default:
      world.user.run(kind);
  }
  return true;
}

}  // namespace sgang::simulation
