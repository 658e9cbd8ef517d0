#pragma once

// The parts of the GPU's Compute. All work on the current device's default stream.

#include <cublasLt.h>
#include <cudnn.h>

#include <array>
#include <map>

#include "cuda/api/compute.h"

namespace sgang::cuda {

// One of the libraries' objects, which are all pointers.
template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

void launch(const Kernel& kernel);

class Products {
 public:
  explicit Products(Compute& compute);
  void multiply(const Product& given);

 private:
  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Owned<cublasLtMatrixLayout_t> a, b, c;
    cublasLtMatmulAlgo_t algorithm;
  };
  const Plan& plan_for(const Product& product, uint32_t alignment);

  Compute& compute_;
  Owned<cublasLtHandle_t> handle_;
  Array<char> workspace_;
  Array<float> narrowed_;
  std::map<std::array<size_t, 14>, Plan> plans_;
};

Owned<cudnnHandle_t> open_cudnn();
std::unique_ptr<ConvPool> make_cudnn_conv_pool(Compute& compute, Owned<cudnnHandle_t> handle,
                                               const ConvolutionShape& shape);

}  // namespace sgang::cuda
