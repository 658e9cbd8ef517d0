#include "world.h"

namespace sgang::simulation {

bool World::save(int node, uint64_t step) {
  if (clock.now() < disk.checkpoints_full_until || !reaches_disk(node)) {
    oracle.save_has_failed();
    return false;
  }
  trace("n{} saves step {}", node, step);
  disk.checkpoint = std::max(disk.checkpoint, step);
  return true;
}

void World::record(const store::Status& status) {
  if (status.state != disk.status.state)
    trace("the record says {}: {}", name_of(status.state), status.reason);
  oracle.recorded(status);
  disk.status = status;
}

void World::record_has_changed() {
  for (Keeper& keeper : keepers) keeper.read_record(false);
}

store::State World::run() {
  // Longer than a job can need, even if it has to wait for its time limit and for dead nodes.
  constexpr Ms time_to_end = 1'500'000;
  trace("{}", scenario.text());
  disk.status.heartbeat_ms = unix_ms();
  disk.batch_job = slurm::JobId{slurm.submit({}).value()};
  Ms calm = 0;
  for (const Fault& fault : scenario.faults) {
    const bool lasts =
        fault.kind == FaultKind::cut_node ||
        (fault.kind >= FaultKind::slow_slurm && fault.kind <= FaultKind::full_checkpoints);
    calm = std::max(calm, fault.time + (lasts ? fault.duration : 0));
    clock.after(fault.time, [this, &fault] { faults_inflicted += inflict(*this, fault) ? 1 : 0; });
  }
  clock.after(calm + 1, [this] { user.see_it_through(); });
  while (clock.step()) {
    if (clock.now() > calm + time_to_end) fail("the job neither ends nor makes progress");
  }
  oracle.ended(user.outcome().value());
  return user.outcome()->state;
}

}  // namespace sgang::simulation
