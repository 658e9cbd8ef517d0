#include "launcher/supervisor/core/snapshot.h"

#include <algorithm>
#include <tuple>

namespace sgang::supervisor {
namespace {

// The parts of a status that a decision depends on, and that no agent would report again.
template <typename Status>
auto essentials(Status& status) {
  auto& ledger = status.ledger;
  return std::tie(status.state, status.reason, status.exit_code, status.slurm_jobs, status.restarts,
                  status.replacements, status.saved_step, status.resumed_from, ledger.supervisors,
                  ledger.launches, ledger.members, ledger.generation, ledger.failures,
                  ledger.capped_requeues, ledger.step_at_requeue, ledger.checkpoint_dir,
                  ledger.real_checkpoint_dir, ledger.takes_steps, ledger.had_checkpoints,
                  ledger.stranded, ledger.joiner_arrays, ledger.lost_nodes, ledger.first_started_ms,
                  status.rescues, ledger.highest_loop, ledger.loop_is_kept);
}

}  // namespace

void SnapshotChanges::apply_to(Snapshot& snapshot) && {
  if (state) snapshot.state = *std::move(state);
  if (status) snapshot.status = *std::move(status);
  for (SlotState& slot : slots) {
    const auto rank = static_cast<size_t>(slot.rank);
    if (rank >= snapshot.slots.size()) snapshot.slots.resize(rank + 1);
    snapshot.slots[rank] = std::move(slot);
  }
}

void ChangeDetector::add_changes(const JobState& state, const store::Status& status,
                                 SnapshotChanges& changes) {
  const bool first = !state_;
  if (state_ != state) changes.state = state_ = state;
  if (!first && essentials(std::as_const(status_)) == essentials(status)) return;
  essentials(status_) = essentials(status);
  status_.step = status.step;
  status_.ledger.highest_step = status.ledger.highest_step;
  changes.status = status_;
}

store::Status merge_status(store::Status recorded, const store::Status& snapshot) {
  // Steps are counted from 0 again in each kept loop.
  if (recorded.ledger.highest_loop != snapshot.ledger.highest_loop)
    recorded.step = recorded.ledger.highest_step = 0;
  essentials(recorded) = essentials(snapshot);
  recorded.step = std::max(recorded.step, snapshot.step);
  recorded.ledger.highest_step =
      std::max(recorded.ledger.highest_step, snapshot.ledger.highest_step);
  return recorded;
}

}  // namespace sgang::supervisor
