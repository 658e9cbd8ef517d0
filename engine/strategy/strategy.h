#pragma once

#include <memory>

#include "base/memory.h"
#include "comm/core/communicator.h"
#include "engine/checkpoint/shard.h"
#include "engine/config/config.h"
#include "engine/model/model.h"

namespace sgang::engine {

// Holds this rank's weights, gradients and optimizer state, and moves them between ranks.
class Strategy : public Parameters {
 public:
  // A step is begin, one pass of the model for each part returned, reduce, and commit. Only commit
  // changes the state, and it cannot fail. After comm::Broken, begin again.

  // The parts of a global batch of `samples` that this rank computes. None is empty.
  virtual std::vector<Share> begin(comm::Communicator& communicator, size_t samples) = 0;
  virtual void reduce() = 0;
  virtual void commit(uint64_t update) = 0;

  // Initial weights, and an optimizer that has made no update.
  virtual void initialize(uint64_t seed) = 0;
  // The whole state as logical tensors, which are the same under every strategy.
  virtual std::vector<checkpoint::Tensor> tensors() const = 0;
  // What rank `rank` of `size` saves. Over all ranks, each value is there once.
  virtual std::vector<checkpoint::Slice> slices(int rank, int size) = 0;

  // Brings a peer's state up to date. With `keep_until_whole`, an interrupted transfer leaves the
  // receiver's state as it was, at the cost of a second copy.
  virtual void send_state(comm::Communicator& communicator, int peer) = 0;
  virtual void receive_state(comm::Communicator& communicator, int peer, bool keep_until_whole) = 0;
};

std::unique_ptr<Strategy> make_strategy(const TrainConfig& config, const std::vector<Unit>& units);

}  // namespace sgang::engine
