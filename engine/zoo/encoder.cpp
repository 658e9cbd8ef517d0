// The two halves of a layer of BERT.

#include <array>
#include <cmath>

#include "base/error.h"
#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {
namespace {

void require_valid(const Workshop& shop, const Encoder& encoder) {
  if (shop.sequence == 0) throw InputError("attention and feed_forward are for text");
  if (!(encoder.dropout >= 0 && encoder.dropout < 1)) throw InputError("dropout must be below 1");
}

std::vector<TensorSpec> closing_tensors(Workshop& shop, const std::string& name,
                                        const Encoder& encoder, size_t inner_width) {
  return unit_of({Linear(shop, inner_width, encoder.hidden).tensors(name + ".dense"),
                  Norm(shop, encoder.hidden, encoder.epsilon).tensors(name + ".LayerNorm")})
      .tensors;
}

// Both end in y = LayerNorm(dropout(Linear(inner)) + x), with the last four of their tensors.
class Residual : public FixedLayer {
 public:
  Residual(Workshop& workshop, Unit tensors, const Encoder& sizes, size_t inner_width)
      : FixedLayer(workshop, workshop.sequence * sizes.hidden, workshop.sequence * sizes.hidden),
        encoder(sizes),
        inner_width_(inner_width) {
    own = std::move(tensors);
  }

 protected:
  size_t rows(const Batch& batch) const { return batch.size() * shop.sequence; }
  float* inner(const Batch& batch) { return inner_.reserve(rows(batch) * inner_width_); }

  void close(const Batch& batch, Tensors tensors, const float* x, float* y) {
    float* const projected = norm_.input(rows(batch));
    out_.forward(rows(batch), tensors.last(4), inner(batch), projected);
    norm_.forward(rows(batch), tensors.last(2), projected, y, x, dropout(batch));
  }

  // Returns the gradient of `inner`, and leaves the residual's part in dx.
  float* reopen(const Batch& batch, Tensors tensors, float* dy, float* dx) {
    float* const sum = dx != nullptr ? dx : dy;
    norm_.backward(rows(batch), tensors.last(2), dy, sum);
    float* const projected = shop.scratch(dropped, rows(batch) * encoder.hidden);
    shop.compute.run(
        cuda::Drop{by_rows(rows(batch), encoder.hidden), sum, dropout(batch), projected});
    float* const gradient = shop.scratch(inner_gradient, rows(batch) * inner_width_);
    out_.backward(rows(batch), tensors.last(4), inner(batch), nullptr, projected, gradient);
    return gradient;
  }

  const Encoder encoder;

 private:
  cuda::Dropout dropout(const Batch& batch) {
    return shop.dropout(batch, shop.sequence, site_, encoder.dropout);
  }

  size_t inner_width_;
  cuda::Array<float> inner_{shop.compute};
  Linear out_{shop, inner_width_, encoder.hidden};
  Norm norm_{shop, encoder.hidden, encoder.epsilon};
  uint32_t site_ = shop.new_site();
};

class FeedForward final : public Residual {
 public:
  FeedForward(Workshop& workshop, Unit tensors, const Encoder& sizes, size_t width)
      : Residual(workshop, std::move(tensors), sizes, width),
        in_(shop, encoder.hidden, width, Activation::gelu) {}

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override {
    in_.forward(rows(batch), tensors, x, inner(batch));
    close(batch, tensors, x, y);
  }
  void backward(const Batch& batch, Tensors tensors, const float* x, const float* /*y*/, float* dy,
                float* dx) override {
    in_.backward(rows(batch), tensors, x, nullptr, reopen(batch, tensors, dy, dx), dx, true);
  }

 private:
  Linear in_;
};

class Attention final : public Residual {
 public:
  Attention(Workshop& workshop, Unit tensors, const Encoder& sizes, size_t heads)
      : Residual(workshop, std::move(tensors), sizes, sizes.hidden), heads_(heads) {}

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override {
    for (size_t i = 0; i < parts_.size(); ++i) {
      project_.forward(rows(batch), tensors.subspan(2 * i), x,
                       parts_[i].reserve(batch.size() * outputs()));
    }
    const auto& [queries, keys, values] = parts_;
    const int32_t* const lengths = shop.lengths(batch);
    const cuda::Dropout all = shop.dropout(batch, heads_ * shop.sequence, site_, encoder.dropout);
    const size_t group = group_of(batch);
    float* const kept = shop.scratch(of_heads, group * scores_in_sample());
    scores_.reserve(batch.size() * scores_in_sample());
    for (size_t first = 0; first < batch.size(); first += group) {
      const size_t at = first * outputs();
      float* const scores = scores_.data() + first * scores_in_sample();
      cuda::Dropout dropout = all;
      if (dropout.keys != nullptr) dropout.keys += first;
      compare(group, queries.data() + at, keys.data() + at, scores);
      shop.compute.run(
          cuda::Attend{score_rows(group), scores, scale(), lengths + first, dropout, kept});
      mix(group, kept, false, values.data() + at, inner(batch) + at);
    }
    close(batch, tensors, x, y);
  }

  void backward(const Batch& batch, Tensors tensors, const float* x, const float* /*y*/, float* dy,
                float* dx) override {
    const float* const dmixed = reopen(batch, tensors, dy, dx);
    const auto& [queries, keys, values] = parts_;
    std::array<float*, 3> gradients{};
    for (size_t i = 0; i < gradients.size(); ++i) {
      gradients[i] = shop.scratch(of_queries + i, batch.size() * outputs());
    }
    const float gain = batch.training ? 1 / (1 - encoder.dropout) : 1;
    const size_t group = group_of(batch);
    float* const dscores = shop.scratch(of_heads, group * scores_in_sample());
    for (size_t first = 0; first < batch.size(); first += group) {
      const size_t at = first * outputs();
      float* const scores = scores_.data() + first * scores_in_sample();
      compare(group, dmixed + at, values.data() + at, dscores);
      shop.compute.run(cuda::AttendBackward{score_rows(group), scores, scale(), gain, dscores});
      mix(group, dscores, false, keys.data() + at, gradients[0] + at);
      mix(group, dscores, true, queries.data() + at, gradients[1] + at);
      mix(group, scores, true, dmixed + at, gradients[2] + at);
    }
    for (size_t i = 0; i < gradients.size(); ++i) {
      project_.backward(rows(batch), tensors.subspan(2 * i), x, nullptr, gradients[i], dx, true);
    }
  }

 private:
  size_t depth() const { return encoder.hidden / heads_; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(depth())); }
  size_t scores_in_sample() const { return heads_ * shop.sequence * shop.sequence; }
  cuda::ByRows score_rows(size_t samples) const {
    return by_rows(samples * heads_ * shop.sequence, shop.sequence);
  }
  // The host takes one sample at a time, whose scores then stay in its cache.
  size_t group_of(const Batch& batch) const {
    return shop.compute.device() != nullptr ? batch.size() : 1;
  }

  cuda::Matrices by_head(const float* data, bool transposed = false) const {
    return {data, encoder.hidden, transposed, depth(), outputs()};
  }
  cuda::Matrices squares(const float* data, bool transposed = false) const {
    return {data, shop.sequence, transposed, shop.sequence * shop.sequence, scores_in_sample()};
  }
  // For each head, a * b'.
  void compare(size_t samples, const float* a, const float* b, float* scores) {
    shop.compute.multiply({shop.sequence, shop.sequence, depth(), by_head(a), by_head(b, true),
                           squares(scores), shop.precision, false, heads_, samples});
  }
  // For each head, scores * b.
  void mix(size_t samples, const float* scores, bool transposed, const float* b, float* result) {
    shop.compute.multiply({shop.sequence, depth(), shop.sequence, squares(scores, transposed),
                           by_head(b), by_head(result), shop.precision, false, heads_, samples});
  }

  size_t heads_;
  Linear project_{shop, encoder.hidden, encoder.hidden};
  std::array<cuda::Array<float>, 3> parts_{cuda::Array<float>(shop.compute),
                                           cuda::Array<float>(shop.compute),
                                           cuda::Array<float>(shop.compute)};
  cuda::Array<float> scores_{shop.compute};
  uint32_t site_ = shop.new_site();
};

}  // namespace

std::unique_ptr<Layer> attention(Workshop& shop, const std::string& name, const Encoder& encoder,
                                 size_t heads) {
  if (heads == 0 || encoder.hidden % heads != 0) {
    throw InputError("a hidden size of {} cannot be cut into {} heads", encoder.hidden, heads);
  }
  require_valid(shop, encoder);
  const Linear project(shop, encoder.hidden, encoder.hidden);
  const std::string self = name + ".attention.self.";
  const Unit unit =
      unit_of({project.tensors(self + "query"), project.tensors(self + "key"),
               project.tensors(self + "value"),
               closing_tensors(shop, name + ".attention.output", encoder, encoder.hidden)});
  if (auto layer = mixed_attention(shop, unit, encoder, heads)) return layer;
  return std::make_unique<Attention>(shop, unit, encoder, heads);
}

std::unique_ptr<Layer> feed_forward(Workshop& shop, const std::string& name, const Encoder& encoder,
                                    size_t width) {
  require_valid(shop, encoder);
  const Unit unit =
      unit_of({Linear(shop, encoder.hidden, width).tensors(name + ".intermediate.dense"),
               closing_tensors(shop, name + ".output", encoder, width)});
  if (auto layer = mixed_feed_forward(shop, unit, encoder, width)) return layer;
  return std::make_unique<FeedForward>(shop, unit, encoder, width);
}

}  // namespace sgang::engine::zoo
