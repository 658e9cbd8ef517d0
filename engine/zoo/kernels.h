#pragma once

// The loops between oneDNN's products and convolutions, each fused into one pass over memory.

#include "engine/zoo/layer.h"

namespace sgang::engine::zoo {

// to[c][r] = from[r][c].
void transpose(const float* from, size_t rows, size_t columns, float* to);
void add(const float* from, size_t count, float* into);

// y[s][o] = activation(y[s][o] + bias[o]).
void bias_activate(size_t samples, size_t outputs, const float* bias, Activation activation,
                   float* y);
// Takes dy back through the activation, in place, and sums it over the samples into dbias.
void bias_activate_backward(size_t samples, size_t outputs, const float* y, Activation activation,
                            float* dy, float* dbias);

inline constexpr int32_t chose_none = 4;

// Bias, ReLU and 2x2 max pooling of `images` convolved images. `choice` records which of the four
// was taken, or that ReLU let none through.
void pool(size_t images, ImageShape pooled, const float* full, const float* bias, float* y,
          int32_t* choice);
// Spreads dy back to the places chosen, with zeros elsewhere, and adds its sum to dbias.
void unpool(size_t images, ImageShape pooled, const float* dy, const int32_t* choice, float* full,
            float* dbias);

// Softmax and cross-entropy. dlogits gets the gradient of `scale` times the summed loss.
Score cross_entropy(size_t samples, size_t classes, const float* logits, const int32_t* labels,
                    float scale, float* dlogits);

}  // namespace sgang::engine::zoo
