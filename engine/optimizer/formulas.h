#pragma once

// The optimizers' arithmetic for one weight, written once for loops on the host and kernels on a
// device. It follows PyTorch's definitions.

#include <cmath>

#if defined(__CUDACC__)
#define SGANG_HOST_DEVICE __host__ __device__
#else
#define SGANG_HOST_DEVICE
#endif

namespace sgang::engine {

struct SgdFormula {
  float lr;
  float momentum;
  float weight_decay;

  SGANG_HOST_DEVICE void operator()(float gradient, float& weight) const {
    weight -= lr * (gradient + weight_decay * weight);
  }
  SGANG_HOST_DEVICE void operator()(float gradient, float& weight, float& velocity) const {
    velocity = momentum * velocity + (gradient + weight_decay * weight);
    weight -= lr * velocity;
  }
};

// Both bias corrections are folded into `step_size` and `eps`, which leaves one root and one
// division a weight.
struct AdamFormula {
  float step_size;
  float one_minus_beta1;
  float one_minus_beta2;
  float eps;
  float weight_decay;

  SGANG_HOST_DEVICE void operator()(float gradient, float& weight, float& mean,
                                    float& square) const {
    gradient += weight_decay * weight;
    mean += one_minus_beta1 * (gradient - mean);
    square += one_minus_beta2 * (gradient * gradient - square);
    weight -= step_size * mean / (sqrtf(square) + eps);
  }
};

}  // namespace sgang::engine
