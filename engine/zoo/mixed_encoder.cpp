// The two halves of a layer of BERT in mixed precision. What passes from layer to layer stays in
// fp32, as under PyTorch's autocast, and all else is kept in 16 bits.

#include <fmt/format.h>

#include <utility>

#include "base/text.h"
#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {
namespace {

using cuda::DataType;

// Rows in a strip. Taller strips leave less for SumColumns, and shorter ones fill a GPU better.
constexpr uint32_t summed_strip = 16;
constexpr uint32_t plain_strip = 4;

cuda::Strips strips_of(size_t rows, size_t width, uint32_t height) {
  return {rows, static_cast<uint32_t>(width), height};
}

uint16_t* scratch_16(Workshop& shop, Scratch which, size_t count) {
  return reinterpret_cast<uint16_t*>(shop.scratch(which, (count + 1) / 2));
}

// x * weight' + bias for each of `parts` pairs of tensors, as one product with their results side
// by side. The biases' gradients are left to the kernel that writes dy.
class MixedLinear {
 public:
  MixedLinear(Workshop& shop, size_t inputs, size_t outputs, size_t parts)
      : shop_(shop), inputs_(inputs), outputs_(outputs), parts_(parts) {}

  void forward(size_t rows, Tensors tensors, const void* x, void* y) {
    const uint16_t* const weights = round(tensors);
    mixed_.multiply({rows,
                     width(),
                     inputs_,
                     {x, inputs_},
                     {weights, inputs_, true},
                     {y, width()},
                     shop_.precision,
                     shop_.precision,
                     weights + width() * inputs_});
  }

  // A dx of floats is added to, and one of 16 bits is overwritten.
  template <typename T>
  void to_input(size_t rows, Tensors tensors, const void* dy, T* dx) {
    constexpr bool floats = std::is_same_v<T, float>;
    mixed_.multiply({rows,
                     inputs_,
                     width(),
                     {dy, width()},
                     {shop_.keeps_weights ? rounded_.data() : round(tensors), inputs_},
                     {dx, inputs_},
                     shop_.precision,
                     floats ? DataType::float32 : shop_.precision,
                     nullptr,
                     floats});
  }

  void to_weights(size_t rows, Tensors tensors, const void* x, const uint16_t* dy) {
    // The engine spaces the gradients evenly, which makes one batch of them.
    const auto gap = [&](size_t part) {
      return tensors[2 * part].gradient - tensors[2 * part - 2].gradient;
    };
    bool even = parts_ > 1 && gap(1) > 0;
    for (size_t part = 2; part < parts_; ++part) even &= gap(part) == gap(1);
    const size_t batch = even ? parts_ : 1;
    for (size_t part = 0; part < parts_; part += batch) {
      mixed_.multiply(
          {outputs_,
           inputs_,
           rows,
           {dy + part * outputs_, width(), true, outputs_},
           {x, inputs_},
           {tensors[2 * part].gradient, inputs_, false, even ? static_cast<size_t>(gap(1)) : 0},
           shop_.precision,
           DataType::float32,
           nullptr,
           false,
           batch});
    }
  }

 private:
  size_t width() const { return parts_ * outputs_; }

  // The weights, and then the biases.
  const uint16_t* round(Tensors tensors) {
    const size_t count = width() * (inputs_ + 1);
    uint16_t* const to =
        shop_.keeps_weights ? rounded_.reserve(count) : scratch_16(shop_, of_weights, count);
    cuda::Round all{{{0, cuda::pack_size}}};
    for (size_t part = 0; part < parts_; ++part) {
      all.add(tensors[2 * part].value, to + part * outputs_ * inputs_, outputs_ * inputs_);
      all.add(tensors[2 * part + 1].value, to + width() * inputs_ + part * outputs_, outputs_);
    }
    mixed_.run(all, shop_.precision);
    return to;
  }

  Workshop& shop_;
  cuda::MixedCompute& mixed_ = *shop_.compute.mixed();
  size_t inputs_;
  size_t outputs_;
  size_t parts_;
  cuda::Array<uint16_t> rounded_{shop_.compute};
};

// y = LayerNorm(dropout(Linear(inner)) + x), where a subclass makes `inner` from Linear(x).
class MixedResidual : public FixedLayer {
 public:
  MixedResidual(Workshop& workshop, Unit tensors, const Encoder& sizes, size_t inner_width,
                size_t parts)
      : FixedLayer(workshop, workshop.sequence * sizes.hidden, workshop.sequence * sizes.hidden),
        encoder(sizes),
        inner_width_(inner_width),
        parts_(parts) {
    own = std::move(tensors);
    shop.handovers[this] = &handover_;
  }
  ~MixedResidual() override { shop.handovers.erase(this); }

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) final {
    const size_t count = batch.size() * outputs();
    if (!handover_.fed) {
      cuda::Round input{{{0, cuda::pack_size}}};
      input.add(x, handover_.input.reserve(count), count);
      run(input);
    }
    const size_t inner_count = rows(batch) * inner_width_;
    in_.forward(rows(batch), tensors, handover_.input.data(),
                projections_.reserve(parts_ * inner_count));
    make_inner(batch, projections_.data(), inner_.reserve(inner_count));
    out_.forward(rows(batch), tensors.last(4), inner_.data(), normal_.reserve(count));
    run(cuda::MixedNormalize{
        {strips_of(rows(batch), encoder.hidden, 1)},
        normal_.data(),
        x,
        dropout(batch),
        tensors.last(2)[0].value,
        tensors.back().value,
        encoder.epsilon,
        gains_.reserve(rows(batch)),
        y,
        handover_.next != nullptr ? handover_.next->input.reserve(count) : nullptr});
  }

  void backward(const Batch& batch, Tensors tensors, const float* /*x*/, const float* /*y*/,
                float* dy, float* dx) final {
    const Tensors closing = tensors.last(4);
    const cuda::Strips strips = strips_of(rows(batch), encoder.hidden, summed_strip);
    uint16_t* const dprojected = scratch_16(shop, dropped, batch.size() * outputs());
    float* const sums = room_for_sums(strips, 3);
    run(cuda::MixedNormalizeBackward{{strips},
                                     dy,
                                     normal_.data(),
                                     gains_.data(),
                                     closing[2].value,
                                     dropout(batch),
                                     dx != nullptr ? dx : dy,
                                     dprojected,
                                     sums});
    finish_sums(strips, sums, {closing[2].gradient, closing[3].gradient, closing[1].gradient});
    uint16_t* const dinner = scratch_16(shop, inner_gradient, rows(batch) * inner_width_);
    out_.to_weights(rows(batch), closing, inner_.data(), dprojected);
    out_.to_input(rows(batch), closing, dprojected, dinner);
    const uint16_t* const dprojections =
        unmake_inner(batch, tensors, projections_.data(), inner_.data(), dinner);
    in_.to_weights(rows(batch), tensors, handover_.input.data(), dprojections);
    if (dx != nullptr) in_.to_input(rows(batch), tensors, dprojections, dx);
  }

 protected:
  virtual void make_inner(const Batch& batch, const uint16_t* projections, uint16_t* inner) = 0;
  // Returns the gradient of the projections, and writes that of their biases.
  virtual const uint16_t* unmake_inner(const Batch& batch, Tensors tensors,
                                       const uint16_t* projections, uint16_t* inner,
                                       uint16_t* dinner) = 0;

  size_t rows(const Batch& batch) const { return batch.size() * shop.sequence; }
  cuda::Strips inner_strips(const Batch& batch, uint32_t height) const {
    return strips_of(rows(batch), inner_width_, height);
  }
  void run(const cuda::MixedKernel& kernel) { mixed.run(kernel, shop.precision); }
  float* room_for_sums(const cuda::Strips& strips, size_t matrices) {
    return shop.scratch(of_strips, matrices * strips.strips() * strips.width);
  }
  void finish_sums(const cuda::Strips& strips, const float* sums,
                   std::initializer_list<float*> gradients) {
    for (float* const gradient : gradients) {
      shop.compute.run(cuda::SumColumns{by_columns(strips.strips(), strips.width, gradient), sums});
      sums += strips.strips() * strips.width;
    }
  }

  const Encoder encoder;
  cuda::MixedCompute& mixed = *shop.compute.mixed();

 private:
  cuda::Dropout dropout(const Batch& batch) {
    return shop.dropout(batch, shop.sequence, site_, encoder.dropout);
  }

  size_t inner_width_;
  size_t parts_;
  Handover handover_{cuda::Array<uint16_t>(shop.compute)};
  MixedLinear in_{shop, encoder.hidden, inner_width_, parts_};
  MixedLinear out_{shop, inner_width_, encoder.hidden, 1};
  cuda::Array<uint16_t> projections_{shop.compute};
  cuda::Array<uint16_t> inner_{shop.compute};
  cuda::Array<uint16_t> normal_{shop.compute};
  cuda::Array<float> gains_{shop.compute};
  uint32_t site_ = shop.new_site();
};

class MixedFeedForward final : public MixedResidual {
 public:
  using MixedResidual::MixedResidual;

 private:
  void make_inner(const Batch& batch, const uint16_t* projections, uint16_t* inner) override {
    run(cuda::MixedGelu{{inner_strips(batch, plain_strip)}, projections, inner});
  }
  const uint16_t* unmake_inner(const Batch& batch, Tensors tensors, const uint16_t* projections,
                               uint16_t* /*inner*/, uint16_t* dinner) override {
    const cuda::Strips strips = inner_strips(batch, summed_strip);
    float* const sums = room_for_sums(strips, 1);
    run(cuda::MixedGeluBackward{{strips}, projections, dinner, sums});
    finish_sums(strips, sums, {tensors[1].gradient});
    return dinner;
  }
};

class MixedAttention final : public MixedResidual {
 public:
  MixedAttention(Workshop& workshop, Unit tensors, const Encoder& sizes,
                 const cuda::AttentionShape& shape)
      : MixedResidual(workshop, std::move(tensors), sizes, sizes.hidden, 3), shape_(shape) {}

 private:
  void make_inner(const Batch& batch, const uint16_t* projections, uint16_t* inner) override {
    mixed.attend(prepare(batch, projections, inner));
  }
  const uint16_t* unmake_inner(const Batch& batch, Tensors tensors, const uint16_t* projections,
                               uint16_t* inner, uint16_t* dinner) override {
    uint16_t* const gradients = scratch_16(shop, of_queries, 3 * batch.size() * outputs());
    const cuda::FusedAttention attention = prepare(batch, projections, inner);
    mixed.attend_backward(attention, dinner, gradients);
    const cuda::Strips strips = inner_strips(batch, summed_strip);
    float* const sums = room_for_sums(strips, 3);
    run(cuda::SumProjections{{strips_of(rows(batch), 3 * encoder.hidden, summed_strip)},
                             gradients,
                             attention.lengths,
                             static_cast<uint32_t>(shop.sequence),
                             sums});
    finish_sums(strips, sums, {tensors[1].gradient, tensors[3].gradient, tensors[5].gradient});
    return gradients;
  }

  // The mask is made again for the backward pass, since it is as large as the scores.
  cuda::FusedAttention prepare(const Batch& batch, const uint16_t* projections, uint16_t* inner) {
    const size_t queries = rows(batch) * shape_.heads;
    const cuda::Dropout drop =
        shop.dropout(batch, shape_.heads * shop.sequence, site_, encoder.dropout);
    uint16_t* kept = nullptr;
    if (drop.rate != 0) {
      kept = scratch_16(shop, of_heads, queries * shape_.padded());
      run(cuda::MarkKept{{strips_of(queries, shape_.padded(), shape_.heads)}, drop, kept});
    }
    return {shape_, batch.size(),        projections, shop.lengths(batch),
            kept,   1 / (1 - drop.rate), inner,       statistics_.reserve(queries)};
  }

  cuda::AttentionShape shape_;
  cuda::Array<float> statistics_{shop.compute};
  uint32_t site_ = shop.new_site();
};

}  // namespace

std::unique_ptr<Layer> mixed_attention(Workshop& shop, const Unit& unit, const Encoder& encoder,
                                       size_t heads) {
  const cuda::AttentionShape shape{shop.precision, heads, shop.sequence, encoder.hidden / heads};
  if (!shop.can_mix(encoder)) return nullptr;
  if (shop.compute.mixed()->can_attend(shape, encoder.dropout != 0))
    return std::make_unique<MixedAttention>(shop, unit, encoder, shape);
  if (!std::exchange(shop.warned_of_attention, true)) {
    log_line(fmt::format(
        "warning: attention will be slow, since this build, GPU and cuDNN cannot fuse it "
        "for heads of width {}",
        shape.depth));
  }
  return nullptr;
}

std::unique_ptr<Layer> mixed_feed_forward(Workshop& shop, const Unit& unit, const Encoder& encoder,
                                          size_t width) {
  if (!shop.can_mix(encoder) || width % cuda::pack_size != 0) return nullptr;
  return std::make_unique<MixedFeedForward>(shop, unit, encoder, width, 1);
}

}  // namespace sgang::engine::zoo
