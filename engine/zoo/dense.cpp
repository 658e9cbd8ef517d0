#include <map>

#include "base/memory.h"
#include "engine/zoo/kernels.h"
#include "engine/zoo/onednn.h"

namespace sgang::engine::zoo {
namespace {

// c = a * b, where a is m x k or, if `a_transposed`, k x m.
void multiply(bool a_transposed, size_t m, size_t n, size_t k, const float* a, const float* b,
              float* c) {
  const auto dim = [](size_t value) { return static_cast<dnnl_dim_t>(value); };
  dnnl::error::wrap_c_api(dnnl_sgemm(a_transposed ? 'T' : 'N', 'N', dim(m), dim(n), dim(k), 1, a,
                                     dim(a_transposed ? m : k), b, dim(n), 0, c, dim(n)),
                          "dnnl_sgemm failed");
}

class Dense final : public Layer {
 public:
  Dense(std::string name, size_t inputs, size_t outputs, Activation activation)
      : name_(std::move(name)), inputs_(inputs), outputs_(outputs), activation_(activation) {}

  Unit unit() const override { return weight_and_bias(name_, {outputs_, inputs_}); }
  size_t outputs() const override { return outputs_; }

  // W * x' and not x * W': oneDNN repacks its right operand on every call, and the batch is much
  // smaller than the weights. That more than pays for transposing the result.
  void forward(size_t samples, std::span<const TensorView> tensors, const float* x,
               float* y) override {
    product_.reserve(outputs_ * samples);
    product_for(samples)({tensors[0].value, x, product_.data()});
    transpose(product_.data(), outputs_, samples, y);
    bias_activate(samples, outputs_, tensors[1].value, activation_, y);
  }

  void backward(size_t samples, std::span<const TensorView> tensors, const float* x, const float* y,
                float* dy, float* dx) override {
    bias_activate_backward(samples, outputs_, y, activation_, dy, tensors[1].gradient);
    if (dx != nullptr) multiply(false, samples, inputs_, outputs_, dy, tensors[0].value, dx);
    multiply(true, outputs_, inputs_, samples, dy, x, tensors[0].gradient);
  }

 private:
  onednn::Call& product_for(size_t samples) {
    using onednn::describe, onednn::Tag;
    const auto [it, added] = products_.try_emplace(samples);
    if (added) {
      const auto weights = describe({outputs_, inputs_}, Tag::ab);
      const auto x = describe({inputs_, samples}, Tag::ba);
      const auto y = describe({outputs_, samples}, Tag::ab);
      it->second = {dnnl::matmul(onednn::plan<dnnl::matmul>(std::tuple(weights, x, y))),
                    {{DNNL_ARG_SRC, weights}, {DNNL_ARG_WEIGHTS, x}, {DNNL_ARG_DST, y}}};
    }
    return it->second;
  }

  std::string name_;
  size_t inputs_;
  size_t outputs_;
  Activation activation_;
  std::map<size_t, onednn::Call> products_;
  Floats product_;
};

}  // namespace

std::unique_ptr<Layer> dense(std::string name, size_t inputs, size_t outputs,
                             Activation activation) {
  return std::make_unique<Dense>(std::move(name), inputs, outputs, activation);
}

}  // namespace sgang::engine::zoo
