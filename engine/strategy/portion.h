#pragma once

#include <functional>

#include "engine/checkpoint/shard.h"
#include "engine/model/layout.h"
#include "engine/optimizer/optimizer.h"

namespace sgang::engine {

// The weights that one rank updates, with their optimizer's state.
class Portion {
 public:
  // Either laid out as the whole model, or with this portion's runs end to end.
  struct Gradients {
    const float* data = nullptr;
    bool whole = false;
  };

  Portion(const Layout& layout, const OptimizerConfig& optimizer, cuda::Compute& compute)
      : layout_(layout), optimizer_(optimizer), compute_(compute) {}

  // Takes these runs of the layout, in order, with values yet to be loaded. With `whole`, their
  // weights lie in that array of the whole model.
  void assign(const std::vector<Share>& runs, float* whole = nullptr);
  size_t size() const { return size_; }
  // Where a run lies when they are end to end.
  Share packed(size_t run) const { return packed_[run]; }
  float* weights(size_t run) const;
  // All that it owns: the weights unless they lie elsewhere, and then each slot.
  cuda::Array<float>& storage() { return storage_; }
  cuda::Compute& compute() const { return compute_; }

  // The whole model's state as logical tensors, which are the same under every strategy.
  std::vector<checkpoint::Tensor> tensors() const;
  // This portion's parts of them, in its compute's memory.
  std::vector<checkpoint::Slice> slices() const;
  // Sets the initial weights and an optimizer that has made no update, and then lets `change` work
  // on those in the host's memory.
  void load(uint64_t seed, const std::function<void(std::span<const checkpoint::Slice>)>& change);

  void apply(const Update& update, Gradients gradients);
  // As cuda::Largest and cuda::Squares have them, over the trained weights.
  int64_t largest(Gradients gradients);
  std::array<int64_t, 2> squares(Gradients gradients, float scale);

 private:
  // The part of one tensor in one run.
  struct Piece {
    const Layout::Tensor* tensor;
    Share place;  // in the layout
    size_t packed;
  };

  void join_pieces();
  float* weights_of(size_t first, size_t packed) const;
  float* slots() const { return storage_.data() + (whole_ != nullptr ? 0 : size_); }
  static const float* gradient_of(const Piece& piece, Gradients gradients) {
    return gradients.data + (gradients.whole ? piece.place.first : piece.packed);
  }
  // The `width` results for each row of a kernel, which `make` gives for a piece.
  std::vector<int64_t> survey(size_t width,
                              const std::function<cuda::Kernel(const Piece&, int64_t*)>& make);

  const Layout& layout_;
  Optimizer optimizer_;
  cuda::Compute& compute_;
  std::vector<Share> runs_;
  std::vector<Share> packed_;
  std::vector<Piece> pieces_;
  std::vector<Piece> stretches_;  // the pieces, with neighbours joined; `tensor` is the first
  size_t size_ = 0;
  float* whole_ = nullptr;
  cuda::Array<float> storage_{compute_};
  cuda::Array<int64_t> results_{compute_};
};

}  // namespace sgang::engine
