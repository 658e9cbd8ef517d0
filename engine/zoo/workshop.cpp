#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/model/random.h"
#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {

cuda::Dropout Workshop::dropout(const Batch& batch, size_t rows_in_sample, uint32_t site,
                                float rate) {
  if (!batch.training || rate == 0) return {.rows_in_sample = rows_in_sample};
  const uint64_t key = derive(derive(batch.seed, "dropout"), batch.epoch);
  std::vector<uint32_t> keys;
  for (const uint64_t id : batch.ids) keys.push_back(static_cast<uint32_t>(derive(key, id)));
  return {keys_.of(std::move(keys)), rows_in_sample, site, rate};
}

size_t length_of(const Batch& batch, size_t sequence, size_t sample) {
  const int32_t* const tokens = batch.labels + sample * sequence;
  return std::find(tokens, tokens + sequence, no_token) - tokens;
}

const int32_t* Workshop::lengths(const Batch& batch) {
  std::vector<int32_t> lengths;
  for (size_t sample = 0; sample < batch.size(); ++sample) {
    lengths.push_back(static_cast<int32_t>(length_of(batch, sequence, sample)));
  }
  return lengths_.of(std::move(lengths));
}

float* Workshop::scratch(size_t which, size_t count) {
  while (scratch_.size() <= which) scratch_.emplace_back(compute);
  return scratch_[which].reserve(count);
}

bool Workshop::can_mix(const Encoder& encoder) const {
  return precision != cuda::DataType::float32 && compute.mixed() != nullptr &&
         encoder.hidden % cuda::pack_size == 0 && encoder.hidden <= cuda::ByStrips::widest;
}

void Workshop::chain(const Layer& before, const Layer& after) {
  if (!handovers.contains(&before) || !handovers.contains(&after)) return;
  handovers[&before]->next = handovers[&after];
  handovers[&after]->fed = true;
}

Unit unit_of(std::initializer_list<std::vector<TensorSpec>> groups) {
  Unit unit;
  for (const auto& group : groups)
    unit.tensors.insert(unit.tensors.end(), group.begin(), group.end());
  return unit;
}

std::vector<TensorSpec> weight_and_bias(const std::string& name,
                                        const std::vector<uint64_t>& shape) {
  const double fan_in = std::accumulate(shape.begin() + 1, shape.end(), 1.0, std::multiplies());
  const auto spread = static_cast<float>(1 / std::sqrt(fan_in));
  return {{.name = name + ".weight", .shape = shape, .spread = spread},
          {.name = name + ".bias", .shape = {shape[0]}, .spread = spread}};
}

std::vector<TensorSpec> Linear::tensors(const std::string& name) const {
  return {{.name = name + ".weight", .shape = {outputs_, inputs_}, .spread = bert_spread},
          {.name = name + ".bias", .shape = {outputs_}}};
}

void Linear::forward(size_t rows, Tensors tensors, const float* x, float* y) {
  shop_.compute.multiply({rows,
                          outputs_,
                          inputs_,
                          {x, inputs_},
                          {tensors[0].value, inputs_, true},
                          {y, outputs_},
                          shop_.precision});
  shop_.compute.run(
      cuda::Activate{by_rows(rows, outputs_), y, tensors[1].value, activation_ == Activation::relu,
                     activation_ == Activation::gelu ? slopes_.reserve(rows * outputs_) : nullptr});
}

void Linear::backward(size_t rows, Tensors tensors, const float* x, const float* y, float* dy,
                      float* dx, bool add) {
  cuda::Compute& compute = shop_.compute;
  const cuda::ByColumns bias = by_columns(rows, outputs_, tensors[1].gradient);
  if (activation_ == Activation::none) compute.run(cuda::SumColumns{bias, dy});
  if (activation_ == Activation::relu) compute.run(cuda::ReluBackward{bias, y, dy});
  if (activation_ == Activation::gelu) compute.run(cuda::GeluBackward{bias, slopes_.data(), dy});
  if (dx != nullptr) {
    compute.multiply({rows,
                      inputs_,
                      outputs_,
                      {dy, outputs_},
                      {tensors[0].value, inputs_},
                      {dx, inputs_},
                      shop_.precision,
                      add});
  }
  compute.multiply({outputs_,
                    inputs_,
                    rows,
                    {dy, outputs_, true},
                    {x, inputs_},
                    {tensors[0].gradient, inputs_},
                    shop_.precision});
}

std::vector<TensorSpec> Norm::tensors(const std::string& name) const {
  return {{.name = name + ".weight", .shape = {width_}, .mean = 1},
          {.name = name + ".bias", .shape = {width_}}};
}

void Norm::forward(size_t rows, Tensors tensors, const float* x, float* y, const float* residual,
                   const cuda::Dropout& dropout) {
  shop_.compute.run(cuda::Normalize{by_rows(rows, width_), x, residual, dropout, tensors[0].value,
                                    tensors[1].value, epsilon_, input(rows), gains_.reserve(rows),
                                    y});
}

void Norm::backward(size_t rows, Tensors tensors, const float* dy, float* dx) {
  cuda::Compute& compute = shop_.compute;
  compute.run(cuda::SumProducts{by_columns(rows, width_, tensors[0].gradient), dy, normal_.data()});
  compute.run(cuda::SumColumns{by_columns(rows, width_, tensors[1].gradient), dy});
  compute.run(cuda::NormalizeBackward{by_rows(rows, width_), dy, normal_.data(), gains_.data(),
                                      tensors[0].value, dx});
}

}  // namespace sgang::engine::zoo
