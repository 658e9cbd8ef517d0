#pragma once

#include <deque>

#include "engine/checkpoint/directory.h"

namespace sgang::checkpoint {

// Removes the checkpoints that a run no longer keeps. A sweep of the directory costs as much as it
// has checkpoints, so the more there are, the more saves go by what the last sweep found.
class Retention {
 public:
  // After `id` has been committed; see Directory::prune(). True if it has swept the directory,
  // which also removes the older checkpoints that were never finished.
  bool published(const Directory& directory, const Id& id, size_t keep, uint64_t good_step);

 private:
  std::deque<Id> kept_;  // oldest first
  size_t saves_until_sweep_ = 0;
};

}  // namespace sgang::checkpoint
