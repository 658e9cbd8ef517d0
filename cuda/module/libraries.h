#pragma once

// The parts of the GPU's Compute. All work on the current device's default stream.

#include <cublasLt.h>
#include <cudnn.h>

#include <array>
#include <map>

#include "cuda/api/compute.h"
#include "cuda/api/mixed.h"

namespace sgang::cuda {

// One of the libraries' objects, which are all pointers.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

void launch(const Kernel& kernel);
void launch(const MixedKernel& kernel, DataType type);

class Products {
 public:
  explicit Products(Compute& compute);
  void multiply(const Product& given);
  void multiply(const TypedProduct& product);

 private:
  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> a, b, c;
    cublasLtMatmulAlgo_t algorithm;
  };
  const Plan& plan_for(const TypedProduct& product, uint32_t alignment);

  Compute& compute_;
  Owned<cublasLtHandle_t> handle_;
  Array<char> workspace_;
  Array<float> narrowed_;
  std::map<std::array<size_t, 16>, Plan> plans_;
};

// See MixedCompute.
class Attender {
 public:
  virtual ~Attender() = default;
  virtual bool can_attend(const AttentionShape& shape, bool drops) = 0;
  // Forward if the last two are null.
  virtual void attend(const FusedAttention& attention, const void* dcontext,
                      void* dprojections) = 0;
};

Owned<cudnnHandle_t> open_cudnn();
// Null in a build without fused attention.
std::unique_ptr<Attender> make_attender(Compute& compute, const Owned<cudnnHandle_t>& handle);
std::unique_ptr<ConvPool> make_cudnn_conv_pool(Compute& compute, Owned<cudnnHandle_t> handle,
                                               const ConvolutionShape& shape);

}  // namespace sgang::cuda
