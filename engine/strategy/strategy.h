#pragma once

#include <memory>

#include "comm/core/communicator.h"
#include "engine/strategy/portion.h"

namespace sgang::engine {

// Where a rank computes: `model` for the passes, and `host` for what is kept off a GPU.
struct Processors {
  cuda::Compute& model;
  cuda::Compute& host;
};

// Holds this rank's weights, gradients and optimizer state, and moves them between ranks.
class Strategy : public Parameters {
 public:
  // `holder` is where the weights and the optimizer's state are kept.
  Strategy(const TrainConfig& config, const std::vector<Unit>& units, cuda::Compute& compute,
           cuda::Compute& holder);

  std::span<const TensorView> acquire(size_t unit, Direction direction) override;
  void release(size_t /*unit*/) override {}
  void gradient_ready(size_t unit) final;

  // Takes this rank's place in a generation. False if its portion has changed, and must be loaded.
  bool enter(comm::Communicator& communicator);
  Portion& portion() { return portion_; }
  const Portion& portion() const { return portion_; }
  // Every rank has the whole state, so any that survives has enough.
  virtual bool replicated() const { return false; }
  // Whether it has a portion, even if an empty one.
  virtual bool holds_state() const { return true; }
  // What this rank saves. Over all ranks, each value is there once.
  virtual std::vector<checkpoint::Slice> own_slices() const { return portion_.slices(); }
  cuda::Compute& compute() const { return compute_; }
  // Of values where the model computes.
  comm::Buffer buffer(float* values, size_t count) const;

  // A step is begin, one pass of the model for each part returned, reduce, and commit. Only commit
  // changes the state, and it cannot fail. After comm::Broken, enter and begin again.

  // The parts of a global batch of `samples` that this rank computes. An empty one stands for a
  // pass that others need its help in; any sample will do for that, and its gradient is dropped.
  std::vector<Share> begin(size_t samples);
  void reduce();
  // Of the reduced gradient, which is not finite if any value is not. All who hold state call
  // these, and they give the same bits however the state is shared out.
  float largest_gradient();
  double gradient_norm(float largest);
  virtual void commit(const Update& update) { portion_.apply(update, reduced()); }

  // The same for an evaluation, in passes of at most `most` samples.
  virtual std::vector<Share> begin_evaluation(size_t samples, size_t most);

 protected:
  virtual bool arrange() = 0;
  virtual std::vector<Share> plan(size_t samples) = 0;
  // Where a unit's own tensors start.
  virtual const float* weights_of(size_t unit) = 0;
  virtual float* gradients_of(size_t unit) = 0;
  virtual void take_gradient(size_t unit) = 0;
  virtual void finish_reducing() = 0;
  virtual Portion::Gradients reduced() const = 0;
  // Over those who hold different portions.
  virtual void combine(std::span<int64_t> /*values*/, comm::Reduction /*reduction*/) {}

  const TrainConfig& config() const { return config_; }
  const Layout& layout() const { return layout_; }
  comm::Communicator& communicator() const { return *communicator_; }
  // Which pass of the step is under way, and whether it has no samples.
  size_t pass() const { return pass_; }
  bool idle() const { return passes_[pass_].count == 0; }
  // This rank's even share.
  Share own_share(size_t count) const;

 private:
  const TrainConfig config_;
  const Layout layout_;
  cuda::Compute& compute_;
  comm::Communicator* communicator_ = nullptr;
  Portion portion_;
  std::vector<std::vector<TensorView>> views_;
  std::vector<Share> passes_;
  size_t pass_ = 0;
  size_t next_ready_ = 0;
  std::array<int64_t, 2> combined_{};
};

// `whole` in as few even parts as leave none with more than `most`, where 0 is no limit. With
// `as_for`, in as many as that number of samples would take.
std::vector<Share> cut_into_passes(Share whole, size_t most, std::optional<size_t> as_for = {});

std::unique_ptr<Strategy> make_allreduce(const TrainConfig& config, const std::vector<Unit>& units,
                                         cuda::Compute& compute);
std::unique_ptr<Strategy> make_zero(const TrainConfig& config, const std::vector<Unit>& units,
                                    Processors processors);
std::unique_ptr<Strategy> make_strategy(const TrainConfig& config, const std::vector<Unit>& units,
                                        Processors processors);

}  // namespace sgang::engine
