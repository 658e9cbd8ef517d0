#pragma once

// The one interface between a model and the engine. The model computes; the engine owns the
// weights and gradients, and decides where they live and when they travel.

#include <cstdint>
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
  // The optimizer leaves an untrained buffer alone. The model writes its share of the buffer's
  // change as the gradient, and the sum over all ranks is added when the step commits.
  bool trained = true;
  // The name of a tensor of an earlier unit whose storage this one shares. This unit writes the
  // gradient, and the earlier one, which the backward pass reaches later, adds to it.
  std::string tied_to;
};

// Tensors that are used together, and whose gradients are ready together.
struct Unit {
  std::vector<TensorSpec> tensors;
};

struct TensorView {
  const float* value = nullptr;
  float* gradient = nullptr;  // to be overwritten
};

class Parameters {
 public:
  virtual ~Parameters() = default;
  // The unit's tensors, in the order declared. The pointers hold until release().
  virtual std::span<const TensorView> acquire(size_t unit) = 0;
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

struct Batch {
  // Never empty. Random draws must be functions of seed, epoch and sample id alone.
  std::span<const uint64_t> ids;
  uint64_t epoch = 0;
  const float* inputs = nullptr;
  const int32_t* labels = nullptr;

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

}  // namespace sgang::engine
