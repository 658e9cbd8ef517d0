#pragma once

// The one interface between a model and the engine, installed as <sgang/model.h>. The model
// computes; the engine owns the weights and gradients, and decides where they live and when they
// travel.
//
// Libraries are built against this. Add to the end of a class, and change nothing that is here.

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace sgang::engine {

struct TensorSpec {
  std::string name;
  std::vector<uint64_t> shape;  // row-major, as exported
  // Initial values are uniform in mean +- spread.
  float mean = 0;
  float spread = 0;
  // The optimizer leaves an untrained buffer alone. In place of its gradient the model writes
  // `scale` times the changes that its samples ask for, and their mean is added when a step
  // commits.
  bool trained = true;
  // The name of a tensor of an earlier unit whose storage this one shares. This unit writes the
  // gradient, and the earlier one, which the backward pass reaches later, adds to it.
  std::string tied_to;
};

// Tensors that are used together, and whose gradients are ready together.
struct Unit {
  std::vector<TensorSpec> tensors;
};

// On a GPU, these point into its memory, and work on them is queued on its default stream.
struct TensorView {
  const float* value = nullptr;
  float* gradient = nullptr;  // to be overwritten; null in the forward direction
};

enum class Direction : uint8_t { forward, backward };

class Parameters {
 public:
  virtual ~Parameters() = default;
  // The unit's tensors, in the order declared. The pointers hold until release(). Every pass must
  // acquire the same units in the same order, whatever its samples.
  virtual std::span<const TensorView> acquire(size_t unit, Direction direction) = 0;
  virtual void release(size_t unit) = 0;
  // Once a pass for each unit, last unit first. The model must not touch those gradients again.
  virtual void gradient_ready(size_t unit) = 0;
};

// A sample is numbers and a label, or else tokens.
struct SampleShape {
  // A row of a table has a height of 1. Channels vary fastest.
  size_t height = 0;
  size_t width = 0;
  size_t channels = 1;
  size_t tokens = 0;

  size_t size() const { return height * width * channels; }
  size_t labels() const { return tokens != 0 ? tokens : 1; }
  bool operator==(const SampleShape&) const = default;
};

// After the end of a short sample of text.
inline constexpr int32_t no_token = -1;

// In the host's memory.
struct Batch {
  // Never empty. Random draws must be functions of seed, epoch and sample id alone.
  std::span<const uint64_t> ids;
  uint64_t epoch = 0;
  const float* inputs = nullptr;
  const int32_t* labels = nullptr;  // or tokens
  uint64_t seed = 0;
  bool training = false;

  size_t size() const { return ids.size(); }
};

// Sums over samples.
struct Score {
  double loss = 0;
  double correct = 0;

  Score& operator+=(const Score& other) {
    loss += other.loss;
    correct += other.correct;
    return *this;
  }
};

class Model {
 public:
  virtual ~Model() = default;
  virtual std::vector<Unit> units() const = 0;
  // Forward and backward. The gradients are those of `scale` times the summed loss.
  virtual Score train(const Batch& batch, float scale, Parameters& parameters) = 0;
  virtual Score evaluate(const Batch& batch, Parameters& parameters) = 0;
};

// One unit of a model that is a chain. Activations are sample after sample, beside the weights.
class Layer {
 public:
  virtual ~Layer() = default;
  virtual Unit unit() const = 0;
  // Floats that it takes and gives for each sample.
  virtual size_t inputs() const = 0;
  virtual size_t outputs() const = 0;

  virtual void forward(const Batch& batch, std::span<const TensorView> tensors, const float* x,
                       float* y) = 0;
  // Follows forward() on the same samples. It may overwrite dy. The first layer gets no dx.
  virtual void backward(const Batch& batch, std::span<const TensorView> tensors, const float* x,
                        const float* y, float* dy, float* dx) = 0;
};
using Layers = std::vector<std::unique_ptr<Layer>>;

enum class Activation : uint8_t { none, relu, gelu };

// The sizes that the layers for text have in common.
struct Encoder {
  size_t hidden = 256;
  float dropout = 0.1F;
  float epsilon = 1e-12F;  // of its layer norms
};

// What a model is made for, and the layers to make it of. They run on the job's processor in its
// precision, and have PyTorch's and Hugging Face's names and shapes. The zoo outlives the model.
class Zoo {
 public:
  virtual ~Zoo() = default;

  virtual SampleShape shape() const = 0;
  virtual size_t classes() const = 0;
  virtual const std::vector<std::string>& vocabulary() const = 0;
  virtual const std::map<std::string, std::string>& options() const = 0;
  // False in a job with GPUs, for which a model's own arithmetic must be written in CUDA.
  virtual bool on_host() const = 0;

  // These three treat each of a sample's `rows` alike.
  virtual std::unique_ptr<Layer> dense(const std::string& name, size_t inputs, size_t outputs,
                                       Activation activation, size_t rows = 1) = 0;
  virtual std::unique_ptr<Layer> layer_norm(const std::string& name, size_t width,
                                            float epsilon = 1e-5F, size_t rows = 1) = 0;
  virtual std::unique_ptr<Layer> dropout(size_t width, float rate, size_t rows = 1) = 0;

  // A 3x3 convolution without padding, ReLU, and 2x2 max pooling. Height and width must be even.
  virtual std::unique_ptr<Layer> conv_pool(const std::string& name, SampleShape input,
                                           size_t filters) = 0;
  // Keeps the top left corner.
  virtual std::unique_ptr<Layer> crop(SampleShape input, size_t height, size_t width) = 0;
  // Puts channels first, the order in which PyTorch flattens.
  virtual std::unique_ptr<Layer> flatten(SampleShape input) = 0;

  // The halves of one of BERT's layers, with their residuals and norms.
  virtual std::unique_ptr<Layer> attention(const std::string& name, const Encoder& encoder,
                                           size_t heads) = 0;
  virtual std::unique_ptr<Layer> feed_forward(const std::string& name, const Encoder& encoder,
                                              size_t width) = 0;

  // The layers in turn, scored against the labels by softmax and cross-entropy.
  virtual std::unique_ptr<Model> classifier(Layers layers) = 0;
  // The layers between BERT's embeddings and its head, scored on masked tokens.
  virtual std::unique_ptr<Model> masked_language_model(const Encoder& encoder, Layers layers) = 0;
};

inline constexpr int model_interface = 1;

}  // namespace sgang::engine

// Makes `function`, which takes a Zoo& and returns a std::unique_ptr<Model>, the library's model.
#define SGANG_MODEL(function)                                                                  \
  extern "C" [[gnu::visibility("default")]] int sgang_model_interface() {                      \
    return ::sgang::engine::model_interface;                                                   \
  }                                                                                            \
  extern "C" [[gnu::visibility("default")]] auto sgang_model_make(::sgang::engine::Zoo* zoo) { \
    return std::unique_ptr<::sgang::engine::Model>((function)(*zoo)).release();                \
  }
