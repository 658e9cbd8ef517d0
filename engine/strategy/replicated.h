#pragma once

#include "engine/model/layout.h"
#include "engine/optimizer/optimizer.h"
#include "engine/strategy/strategy.h"

namespace sgang::engine {

// What the strategies have in common in which every rank holds the whole state.
class Replicated : public Strategy {
 public:
  Replicated(const TrainConfig& config, const std::vector<Unit>& units);

  std::span<const TensorView> acquire(size_t unit) override;
  void release(size_t /*unit*/) override {}

  void initialize(uint64_t seed) override;
  std::vector<checkpoint::Tensor> tensors() const override;
  std::vector<checkpoint::Slice> slices(int rank, int size) override;
  void send_state(comm::Communicator& communicator, int peer) override;
  void receive_state(comm::Communicator& communicator, int peer, bool keep_until_whole) override;

 protected:
  const Layout& layout() const { return layout_; }
  // Where the model writes the gradients of the pass under way.
  virtual float* gradients() = 0;
  void apply(uint64_t update, const float* reduced);

 private:
  Layout layout_;
  Optimizer optimizer_;
  // The weights, then each of the optimizer's slots, `stride_` apart.
  size_t stride_;
  Floats state_;
  Floats incoming_;
  std::vector<std::vector<TensorView>> views_;
};

}  // namespace sgang::engine
