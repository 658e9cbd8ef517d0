#pragma once

#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {

// The last layer of a masked language model in mixed precision, joined to its loss. It keeps the
// scores to itself, in rows that are padded for the tensor cores, and so has no outputs.
class MixedDecoder final : public FixedLayer {
 public:
  // A weight and a bias, for `rows` of each sample.
  MixedDecoder(Workshop& workshop, std::vector<TensorSpec> tensors, size_t rows);

  // What forward() scores against. Its logits and their gradient are not used.
  void aim_at(const cuda::CrossEntropy& loss) { loss_ = loss; }
  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override;
  void backward(const Batch& batch, Tensors tensors, const float* x, const float* y, float* dy,
                float* dx) override;

 private:
  cuda::MixedCompute& mixed_ = *shop.compute.mixed();
  size_t classes_;
  size_t hidden_;
  size_t padded_ = (classes_ + 63) / 64 * 64;
  cuda::CrossEntropy loss_{};
  cuda::Array<uint16_t> weights_{shop.compute};  // the padding's rows stay zero
  cuda::Array<uint16_t> input_{shop.compute};
  cuda::Array<uint16_t> dlogits_{shop.compute};
};

}  // namespace sgang::engine::zoo
