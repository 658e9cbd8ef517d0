#pragma once

#include <functional>

#include "comm/core/communicator.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::engine {

// How far a rank's state has come, as it tells the others on joining.
struct StateSummary {
  checkpoint::Progress progress;
  uint64_t incarnation = 0;
  uint64_t saved_step = 0;  // a step that is known to need no saving
  bool whole = false;       // what it holds is this step's
  bool bad_loss = false;    // the last step's was not finite
  bool owes_checkpoint = false;
  bool stop = false;
  Clock::duration since_save{};  // or since its process began, as of entering the generation

  // A death can leave some survivors one step ahead. The highest step wins.
  auto reach() const {
    return std::tuple(whole, incarnation, progress.step, progress.updates, progress.epoch);
  }
};

// Makes what any rank has asked for, or is owed, this rank's concern too. Rank 0 acts on some of
// it, and may be a newcomer.
void share_requests(const std::vector<StateSummary>& all, StateSummary& own);

// For state that every rank holds in full. In each round, every rank that has the best passes it to
// one that has not, until `own` is the best of `all`.
void catch_up(int rank, const std::vector<StateSummary>& all, StateSummary& own,
              const std::function<void(int peer)>& send_to,
              const std::function<void(int peer)>& receive_from);

}  // namespace sgang::engine
