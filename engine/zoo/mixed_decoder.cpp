#include "engine/zoo/mixed_decoder.h"

#include <algorithm>

namespace sgang::engine::zoo {

MixedDecoder::MixedDecoder(Workshop& workshop, std::vector<TensorSpec> tensors, size_t rows)
    : FixedLayer(workshop, rows * tensors[0].shape[1], 0),
      classes_(tensors[0].shape[0]),
      hidden_(tensors[0].shape[1]) {
  own = {std::move(tensors)};
}

void MixedDecoder::forward(const Batch& /*batch*/, Tensors tensors, const float* x, float* /*y*/) {
  const size_t rows = loss_.rows;
  cuda::Round operands{{{0, cuda::pack_size}}};
  operands.add(x, input_.reserve(rows * hidden_), rows * hidden_);
  operands.add(tensors[0].value, weights_.reserve(padded_ * hidden_), classes_ * hidden_);
  mixed_.run(operands, shop.precision);
  float* const logits = shop.scratch(of_heads, rows * padded_);
  mixed_.multiply({rows,
                   padded_,
                   hidden_,
                   {input_.data(), hidden_},
                   {weights_.data(), hidden_, true},
                   {logits, padded_},
                   shop.precision});
  const auto padded = static_cast<uint32_t>(padded_);
  mixed_.run(cuda::MixedCrossEntropy{{{rows, std::min(padded, cuda::ByStrips::widest)}},
                                     loss_.width,
                                     padded,
                                     logits,
                                     tensors[1].value,
                                     loss_.labels,
                                     loss_.weights,
                                     loss_.scale,
                                     dlogits_.reserve(rows * padded_),
                                     loss_.results},
             shop.precision);
}

void MixedDecoder::backward(const Batch& /*batch*/, Tensors tensors, const float* /*x*/,
                            const float* /*y*/, float* /*dy*/, float* dx) {
  const size_t rows = loss_.rows;
  const cuda::Strips strips{rows, static_cast<uint32_t>(padded_), 64};
  float* const sums = shop.scratch(of_strips, strips.strips() * classes_);
  mixed_.run(cuda::SumPadded{{strips}, dlogits_.data(), loss_.width, sums}, shop.precision);
  shop.compute.run(
      cuda::SumColumns{by_columns(strips.strips(), classes_, tensors[1].gradient), sums});
  mixed_.multiply({rows,
                   hidden_,
                   padded_,
                   {dlogits_.data(), padded_},
                   {weights_.data(), hidden_},
                   {dx, hidden_},
                   shop.precision});
  mixed_.multiply({classes_,
                   hidden_,
                   rows,
                   {dlogits_.data(), padded_, true},
                   {input_.data(), hidden_},
                   {tensors[0].gradient, hidden_},
                   shop.precision});
}

}  // namespace sgang::engine::zoo
