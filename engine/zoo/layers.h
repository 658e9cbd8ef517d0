#pragma once

// The zoo's layers, and the steps that they are made of. See Zoo for what each is.

#include "cuda/api/mixed.h"
#include "cuda/api/transfers.h"
#include "engine/model/model.h"

namespace sgang::engine::zoo {

using Tensors = std::span<const TensorView>;

// A copy, where the kernels run, of values that seldom change.
template <typename T>
class Mirror {
 public:
  Mirror(cuda::Compute& compute, cuda::Transfers& transfers)
      : transfers_(transfers), copy_(compute) {}

  const T* of(std::vector<T> values) {
    if (values != values_) transfers_.upload(copy_, values_ = std::move(values));
    return copy_.data();
  }

 private:
  cuda::Transfers& transfers_;
  std::vector<T> values_;
  cuda::Array<T> copy_;
};

// The uses of Workshop::scratch().
enum Scratch : uint8_t {
  dropped,
  inner_gradient,
  of_heads,
  of_queries,
  of_keys,
  of_values,
  of_strips,
  of_weights
};

// A layer's input in 16 bits. In a chain, the layer before it may write that as it writes its
// output.
struct Handover {
  cuda::Array<uint16_t> input;
  bool fed = false;
  Handover* next = nullptr;
};

// What one model's layers share.
class Workshop {
 public:
  Workshop(cuda::Compute& on, cuda::DataType type, size_t tokens, bool keep_weights)
      : compute(on), precision(type), sequence(tokens), keeps_weights(keep_weights) {}

  // A number for one place where values are dropped.
  uint32_t new_site() { return sites_++; }
  cuda::Dropout dropout(const Batch& batch, size_t rows_in_sample, uint32_t site, float rate);
  // How many tokens each sample has.
  const int32_t* lengths(const Batch& batch);
  // Room that holds only while a layer is at work.
  float* scratch(size_t which, size_t count);
  // Whether the processor, the precision and these sizes allow mixed precision.
  bool can_mix(const Encoder& encoder) const;
  // Says that one layer's output is always the other's input, unchanged.
  void chain(const Layer& before, const Layer& after);

  cuda::Compute& compute;
  const cuda::DataType precision;
  const size_t sequence;
  // Whether a layer may keep its weights in 16 bits until the backward pass.
  const bool keeps_weights;
  cuda::Transfers transfers{compute};
  std::map<const Layer*, Handover*> handovers;  // of the layers that have one
  bool warned_of_attention = false;

 private:
  uint32_t sites_ = 0;
  Mirror<uint32_t> keys_{compute, transfers};
  Mirror<int32_t> lengths_{compute, transfers};
  std::vector<cuda::Array<float>> scratch_;
};

size_t length_of(const Batch& batch, size_t sequence, size_t sample);

inline cuda::ByRows by_rows(size_t rows, size_t width) {
  return {rows, static_cast<uint32_t>(width)};
}
inline cuda::ByColumns by_columns(size_t rows, size_t width, float* sums) {
  return {rows, static_cast<uint32_t>(width), sums};
}

// A layer whose tensors and sizes are known when it is made.
class FixedLayer : public Layer {
 public:
  FixedLayer(Workshop& workshop, size_t inputs, size_t outputs)
      : shop(workshop), inputs_(inputs), outputs_(outputs) {}

  Unit unit() const final { return own; }
  size_t inputs() const final { return inputs_; }
  size_t outputs() const final { return outputs_; }

 protected:
  Workshop& shop;
  Unit own;

 private:
  size_t inputs_;
  size_t outputs_;
};

// activation(x * weight' + bias). Its tensors are the weight and then the bias.
class Linear {
 public:
  Linear(Workshop& shop, size_t inputs, size_t outputs, Activation activation = Activation::none)
      : shop_(shop), inputs_(inputs), outputs_(outputs), activation_(activation) {}

  // As BERT starts them.
  std::vector<TensorSpec> tensors(const std::string& name) const;
  void forward(size_t rows, Tensors tensors, const float* x, float* y);
  // Only ReLU needs y. With `add`, dx is added to.
  void backward(size_t rows, Tensors tensors, const float* x, const float* y, float* dy, float* dx,
                bool add = false);

 private:
  Workshop& shop_;
  size_t inputs_;
  size_t outputs_;
  Activation activation_;
  cuda::Array<float> slopes_{shop_.compute};
};

// Layer normalization, with the same two tensors.
class Norm {
 public:
  Norm(Workshop& shop, size_t width, float epsilon)
      : shop_(shop), width_(width), epsilon_(epsilon) {}

  std::vector<TensorSpec> tensors(const std::string& name) const;
  // Where x may be written, to spare a copy.
  float* input(size_t rows) { return normal_.reserve(rows * width_); }
  // Of x, or of dropout(x) + residual.
  void forward(size_t rows, Tensors tensors, const float* x, float* y,
               const float* residual = nullptr, const cuda::Dropout& dropout = {});
  // dx, which may be dy, is the gradient of that sum.
  void backward(size_t rows, Tensors tensors, const float* dy, float* dx);

 private:
  Workshop& shop_;
  size_t width_;
  float epsilon_;
  cuda::Array<float> normal_{shop_.compute};
  cuda::Array<float> gains_{shop_.compute};
};

// Uniform values with this spread have BERT's deviation of 0.02.
inline constexpr float bert_spread = 0.034641016F;

Unit unit_of(std::initializer_list<std::vector<TensorSpec>> groups);
// A weight and a bias named, shaped and initialized as PyTorch's Linear and Conv2d have them.
std::vector<TensorSpec> weight_and_bias(const std::string& name,
                                        const std::vector<uint64_t>& shape);

std::unique_ptr<Layer> dense(Workshop& shop, std::vector<TensorSpec> tensors, Activation activation,
                             size_t rows);
std::unique_ptr<Layer> layer_norm(Workshop& shop, const std::string& name, size_t width,
                                  float epsilon, size_t rows);
std::unique_ptr<Layer> dropout(Workshop& shop, size_t width, float rate, size_t rows);
std::unique_ptr<Layer> conv_pool(Workshop& shop, const std::string& name, SampleShape input,
                                 size_t filters);
std::unique_ptr<Layer> crop(Workshop& shop, SampleShape input, size_t height, size_t width);
std::unique_ptr<Layer> flatten(Workshop& shop, SampleShape input);
std::unique_ptr<Layer> attention(Workshop& shop, const std::string& name, const Encoder& encoder,
                                 size_t heads);
std::unique_ptr<Layer> feed_forward(Workshop& shop, const std::string& name, const Encoder& encoder,
                                    size_t width);
// The same two in mixed precision, or null if the processor, precision or sizes do not allow it.
std::unique_ptr<Layer> mixed_attention(Workshop& shop, const Unit& unit, const Encoder& encoder,
                                       size_t heads);
std::unique_ptr<Layer> mixed_feed_forward(Workshop& shop, const Unit& unit, const Encoder& encoder,
                                          size_t width);

}  // namespace sgang::engine::zoo
