#pragma once

#include <array>

#include "base/fd.h"
#include "launcher/supervisor/core/snapshot.h"

namespace sgang::supervisor {

// Keeps the core's snapshot in two memory files that the keeper holds, so that it outlives the
// supervisor and needs no disk.
//
// A file has one line of JSON for each set of changes, and the first has the whole snapshot. A line
// that a death has cut short is not read. When one file has grown long, the other is begun anew.
class SnapshotStore {
 public:
  explicit SnapshotStore(std::array<Fd, 2> files);

  // Nothing if no supervisor has stored anything.
  const std::optional<Snapshot>& snapshot() const { return snapshot_; }
  // How far the core's time was behind the clock, for the job's suspensions by Slurm.
  Clock::duration lag() const { return lag_; }

  void store(SnapshotChanges changes, Clock::duration lag);

 private:
  std::array<Fd, 2> files_;
  std::optional<Snapshot> snapshot_;
  Clock::duration lag_{};
  uint64_t edition_ = 0;  // grows as the files take turns; the present one is edition_ % 2
  size_t size_ = 0;
  size_t size_limit_ = 0;
};

}  // namespace sgang::supervisor
