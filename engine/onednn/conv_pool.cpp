#include "engine/onednn/conv_pool.h"

#include <algorithm>
#include <bit>
#include <map>

#include "engine/cpu/threads.h"
#include "engine/onednn/kernels.h"
#include "engine/onednn/onednn.h"
#include "engine/onednn/sparse_backward.h"

namespace sgang::engine::onednn {
namespace {

// The unpooled images are four times the size of the output, and are never kept. The batch goes
// through in groups small enough for them to stay in a core's cache.
constexpr size_t group_bytes = size_t{384} << 10;

// oneDNN's three convolutions for one size of group. Each wants the weights in a layout of its own.
struct Convolutions {
  struct Pass {
    Call convolve;
    Call repack;
    Floats weights;
  };

  Convolutions(size_t images, ImageShape input, size_t channels) {
    const auto x = describe({images, input.channels, input.height, input.width}, Tag::nhwc);
    const auto y = describe({images, channels, input.height - 2, input.width - 2}, Tag::nhwc);
    const auto plain = describe({channels, input.channels, 3, 3}, Tag::oihw);
    const auto any = describe({channels, input.channels, 3, 3}, Tag::any);
    const auto direct = dnnl::algorithm::convolution_direct;
    const dnnl::memory::dims stride{1, 1};
    const dnnl::memory::dims none{0, 0};
    const auto room = [](const dnnl::memory::desc& layout) {
      return Floats(layout.get_size() / sizeof(float));
    };

    const std::tuple settings(direct, x, any, y, stride, none, none);
    const auto ahead = plan<dnnl::convolution_forward>(
        std::tuple_cat(std::tuple(dnnl::prop_kind::forward_training), settings));
    auto packed = ahead.weights_desc();
    forward = {{dnnl::convolution_forward(ahead),
                {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DST, y}}},
               reorder(plain, packed),
               room(packed)};

    const auto back = plan<dnnl::convolution_backward_data>(settings, ahead);
    packed = back.weights_desc();
    to_input = {{dnnl::convolution_backward_data(back),
                 {{DNNL_ARG_DIFF_DST, y}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DIFF_SRC, x}}},
                reorder(plain, packed),
                room(packed)};

    const auto learn = plan<dnnl::convolution_backward_weights>(settings, ahead);
    packed = learn.diff_weights_desc();
    to_weights = {{dnnl::convolution_backward_weights(learn),
                   {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, y}, {DNNL_ARG_DIFF_WEIGHTS, packed}}},
                  reorder(packed, plain),
                  room(packed)};
    sum = room(packed);
  }

  Pass forward;
  Pass to_input;
  Pass to_weights;
  Floats sum;  // of to_weights.weights over the groups
};

class Grouped final : public cuda::ConvPool {
 public:
  Grouped(ImageShape input, size_t channels)
      : input_(input),
        pooled_{(input.height - 2) / 2, (input.width - 2) / 2, channels},
        gradient_(channels * input.channels * 9) {}

  void forward(size_t samples, const float* weights, const float* bias, const float* x,
               float* y) override {
    choice_.resize(std::max(choice_.size(), samples * outputs()));
    for (const Run& run : cut(samples)) {
      Convolutions::Pass& pass = convolutions_for(run.images).forward;
      pass.repack({weights, pass.weights.data()});
      for (size_t first = run.first; first < run.end; first += run.images) {
        pass.convolve({x + first * input_.size(), pass.weights.data(), full_.data()});
        parallel_for(run.images, 1, [&](Share part) {
          const size_t at = (first + part.first) * outputs();
          pool(part.count, pooled_, full_image(part.first), bias, y + at, &choice_[at]);
        });
      }
    }
  }

  void backward(size_t samples, const float* weights, const float* x, const float* dy,
                float* dweights, float* dbias, float* dx) override {
    std::fill_n(dweights, gradient_.size(), 0.0F);
    std::fill_n(dbias, pooled_.channels, 0.0F);
    if (input_.channels % sparse_lanes == 0) {
      backward_sparse(samples, {weights, dweights, dbias}, x, dy, dx);
    } else {
      backward_dense(samples, {weights, dweights, dbias}, x, dy, dx);
    }
  }

 private:
  struct Tensors {
    const float* weights;
    float* dweights;
    float* dbias;
  };

  size_t outputs() const { return pooled_.size(); }

  void backward_sparse(size_t samples, const Tensors& tensors, const float* x, const float* dy,
                       float* dx) {
    const size_t weights = gradient_.size();
    const size_t filter = 9 * input_.channels;
    // The weights with their channels last, and then each thread's sums for weights and bias.
    const size_t threads = std::min(thread_count(), samples);
    const size_t stride = weights + pooled_.channels;
    sparse_.reserve(weights + threads * stride);
    float* const sums = sparse_.data() + weights;
    for (size_t at = 0; at < weights; at += filter) {
      transpose(tensors.weights + at, input_.channels, 9, sparse_.data() + at);
    }
    parallel_for(threads, 1, [&](Share thread) {
      float* const own = sums + thread.first * stride;
      std::fill_n(own, stride, 0.0F);
      const SparseBackward layer{input_, pooled_, sparse_.data(), own, own + weights};
      const auto [first, count] = share_of(samples, threads, thread.first);
      for (size_t i = first; i < first + count; ++i) {
        sparse_backward(layer, x + i * input_.size(), dy + i * outputs(), &choice_[i * outputs()],
                        dx != nullptr ? dx + i * input_.size() : nullptr);
      }
    });
    for (size_t thread = 1; thread < threads; ++thread) add(sums + thread * stride, stride, sums);
    for (size_t at = 0; at < weights; at += filter) {
      transpose(sums + at, 9, input_.channels, tensors.dweights + at);
    }
    add(sums + weights, pooled_.channels, tensors.dbias);
  }

  void backward_dense(size_t samples, const Tensors& tensors, const float* x, const float* dy,
                      float* dx) {
    for (const Run& run : cut(samples)) {
      auto& [ahead, to_input, to_weights, sum] = convolutions_for(run.images);
      if (dx != nullptr) to_input.repack({tensors.weights, to_input.weights.data()});
      std::ranges::fill(sum.span(), 0.0F);
      for (size_t first = run.first; first < run.end; first += run.images) {
        spread(first, run.images, dy, tensors.dbias);
        const size_t at = first * input_.size();
        to_weights.convolve({x + at, full_.data(), to_weights.weights.data()});
        add(to_weights.weights.data(), sum.size(), sum.data());
        if (dx != nullptr) to_input.convolve({full_.data(), to_input.weights.data(), dx + at});
      }
      to_weights.repack({sum.data(), gradient_.data()});
      add(gradient_.data(), gradient_.size(), tensors.dweights);
    }
  }

  // Samples from `first` to `end`, in groups of `images`.
  struct Run {
    size_t first;
    size_t end;
    size_t images;
  };

  std::vector<Run> cut(size_t samples) {
    const size_t fit = std::max<size_t>(1, group_bytes / (4 * outputs() * sizeof(float)));
    const size_t images = std::min(samples, std::bit_floor(fit) * thread_count());
    full_.reserve(images * 4 * outputs());
    bias_parts_.reserve(images * pooled_.channels);
    const size_t even = samples / images * images;
    std::vector<Run> runs{{0, even, images}};
    if (even < samples) runs.push_back({even, samples, samples - even});
    return runs;
  }

  // Unpools one group into full_. Each thread sums the bias's gradient in a row of its own.
  void spread(size_t first, size_t images, const float* dy, float* dbias) {
    const size_t channels = pooled_.channels;
    std::fill_n(bias_parts_.data(), images * channels, 0.0F);
    parallel_for(images, 1, [&](Share part) {
      const size_t at = (first + part.first) * outputs();
      unpool(part.count, pooled_, dy + at, &choice_[at], full_image(part.first),
             bias_parts_.data() + part.first * channels);
    });
    for (size_t i = 0; i < images; ++i) add(bias_parts_.data() + i * channels, channels, dbias);
  }

  float* full_image(size_t index) const { return full_.data() + index * 4 * outputs(); }

  Convolutions& convolutions_for(size_t images) {
    return convolutions_.try_emplace(images, images, input_, pooled_.channels).first->second;
  }

  ImageShape input_;
  ImageShape pooled_;
  std::map<size_t, Convolutions> convolutions_;
  std::vector<int32_t> choice_;
  Floats full_;
  Floats bias_parts_;
  Floats gradient_;
  Floats sparse_;
};

}  // namespace

std::unique_ptr<cuda::ConvPool> make_conv_pool(const cuda::ConvolutionShape& shape) {
  return std::make_unique<Grouped>(ImageShape{shape.height, shape.width, shape.channels},
                                   shape.filters);
}

}  // namespace sgang::engine::onednn
