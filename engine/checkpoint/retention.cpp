#include "engine/checkpoint/retention.h"

namespace sgang::checkpoint {

bool Retention::published(const Directory& directory, const Id& id, size_t keep,
                          uint64_t good_step) {
  constexpr size_t checkpoints_per_save = 8;
  // Another rank may have saved in between, unless the generation is the same.
  const bool follows = saves_until_sweep_ > 0 && kept_.back().generation == id.generation &&
                       kept_.back().step <= id.step && kept_.back() < id;
  if (!follows || keep < checkpoints_per_save) {
    const std::vector<Id> kept = directory.prune(keep, good_step);
    kept_.assign(kept.begin(), kept.end());
    saves_until_sweep_ = kept_.size() / checkpoints_per_save;
    // An early checkpoint may overtake a regular one that is still being written.
    if (id.phase == Phase::regular) directory.abandon_before(id);
    return true;
  }
  --saves_until_sweep_;
  if (kept_.back().step == id.step) {
    directory.remove(kept_.back());
    kept_.pop_back();
  }
  kept_.push_back(id);
  for (; kept_.size() > keep && kept_[1].step <= good_step; kept_.pop_front())
    directory.remove(kept_.front());
  return false;
}

}  // namespace sgang::checkpoint
