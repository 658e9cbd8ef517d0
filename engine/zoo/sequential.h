#pragma once

#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {

// Layers in turn, whose last gives rows of scores for softmax and cross-entropy. As it is, a sample
// is one row, and has its label.
class Sequential : public Model {
 public:
  // The first layer takes `inputs` floats of each sample.
  Sequential(Workshop& workshop, Layers layers, size_t inputs, size_t classes);

  std::vector<Unit> units() const final;
  Score train(const Batch& batch, float scale, Parameters& parameters) final;
  Score evaluate(const Batch& batch, Parameters& parameters) final;

 protected:
  // For each row of scores: the right class, and how much it counts.
  struct Targets {
    std::vector<int32_t> labels;
    std::vector<float> weights;
  };
  // It may change the batch that the layers see.
  virtual Targets prepare(Batch& batch);
  // Before a pass. True if the last layer will compute that loss itself.
  virtual bool hand_over(const cuda::CrossEntropy& /*loss*/) { return false; }

 private:
  void forward(Batch& batch, float scale, Parameters& parameters);
  Score score();
  const float* input_of(size_t layer) const;
  float* gradient_of(size_t layer, const Batch& batch);

  cuda::Compute& compute_;
  cuda::Transfers& transfers_;
  Layers layers_;
  size_t classes_;
  size_t first_trained_ = 0;
  const float* inputs_ = nullptr;
  cuda::Array<float> uploaded_{compute_};
  std::vector<cuda::Array<float>> activations_;
  std::vector<cuda::Array<float>> gradients_;  // of even and of odd layers' outputs
  cuda::Array<int32_t> labels_{compute_};
  Mirror<float> weights_{compute_, transfers_};
  cuda::Array<float> results_{compute_};
  size_t scored_rows_ = 0;
};

struct Masking {
  std::vector<std::string> vocabulary;
  size_t embeddings = 0;  // rows for tokens, which may be more
  size_t positions = 512;
  size_t kinds = 2;  // of segment
  double share = 0.15;
};

std::unique_ptr<Model> masked_language_model(Workshop& shop, const Encoder& encoder,
                                             const Masking& masking, Layers layers);

}  // namespace sgang::engine::zoo
