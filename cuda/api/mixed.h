#pragma once

// Mixed precision: arithmetic on weights and activations that are kept in 16 bits, with sums in
// fp32. Arrays start on 16 bytes.

#include <variant>

#include "cuda/api/mixed_kernels.h"

namespace sgang::cuda {

using MixedKernel =
    std::variant<Round, MixedGelu, MixedGeluBackward, MarkKept, SumProjections, MixedNormalize,
                 MixedNormalizeBackward, MixedCrossEntropy, SumPadded>;

// Row-major. The steps are in values.
struct Operand {
  const void* data = nullptr;
  size_t row_step = 0;
  bool transposed = false;  // it is the transpose of what is stored
  size_t batch_step = 0;
};

// c = a * b + bias, or with `add`, c += a * b, where a is m x k and b is k x n; `batch` times.
struct TypedProduct {
  size_t m = 0, n = 0, k = 0;
  Operand a, b, c;
  DataType operands = DataType::float32;
  DataType result = DataType::float32;
  const void* bias = nullptr;  // a row, of the result's type
  bool add = false;
  size_t batch = 1;
};

struct AttentionShape {
  DataType type = DataType::bfloat16;
  size_t heads = 0, sequence = 0, depth = 0;

  size_t hidden() const { return heads * depth; }
  // The step between the rows of a matrix of scores.
  size_t padded() const { return (sequence + pack_size - 1) / pack_size * pack_size; }
};

// context = dropout(softmax(queries * keys' / sqrt(depth))) * values, for each sample and head.
struct FusedAttention {
  AttentionShape shape;
  size_t samples = 0;
  const void* projections = nullptr;  // by token: its queries, then its keys, then its values
  const int32_t* lengths = nullptr;   // by sample: how many tokens are attended to
  const void* kept = nullptr;         // by sample, head and query, from MarkKept; null keeps all
  float gain = 1;                     // of what is kept
  void* context = nullptr;
  float* statistics = nullptr;  // by sample, head and query: the logarithm of softmax's divisor
};

class MixedCompute {
 public:
  virtual ~MixedCompute() = default;

  virtual void run(const MixedKernel& kernel, DataType type) = 0;
  virtual void multiply(const TypedProduct& product) = 0;

  // Whether it can do the next two, with the same bits every time.
  virtual bool can_attend(const AttentionShape& shape, bool drops) = 0;
  virtual void attend(const FusedAttention& attention) = 0;
  // Follows attend(). It may leave the gradients of the padding's keys and values unwritten.
  virtual void attend_backward(const FusedAttention& attention, const void* dcontext,
                               void* dprojections) = 0;
};

}  // namespace sgang::cuda
