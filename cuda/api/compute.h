#pragma once

// The arithmetic of training, on the host or on a GPU. Models and strategies are written once,
// against this. A device queues the work on its default stream.

#include <variant>
#include <vector>

#include "cuda/api/array_kernels.h"
#include "cuda/api/device.h"
#include "cuda/api/layer_kernels.h"
#include "cuda/api/update_kernels.h"

namespace sgang::cuda {

using Kernel =
    std::variant<Zero, Add, Permute, Gather, Scatter, Narrow, SumColumns, SumProducts, Activate,
                 ReluBackward, GeluBackward, Drop, Normalize, NormalizeBackward, Attend,
                 AttendBackward, Embed, CrossEntropy, Pool, Unpool, Sgd, Adam, Largest, Squares>;

// Row-major. The steps are in values.
struct Matrices {
  const float* data = nullptr;
  size_t row_step = 0;
  bool transposed = false;  // it is the transpose of what is stored
  size_t inner_step = 0;
  size_t outer_step = 0;
};

// c = a * b, or with `add`, c += a * b, where a is m x k and b is k x n. There are `outer` groups
// of `inner` such products. a and b are rounded to `precision`; sums are in fp32.
struct Product {
  size_t m = 0, n = 0, k = 0;
  Matrices a, b, c;
  DataType precision = DataType::float32;
  bool add = false;
  size_t inner = 1, outer = 1;

  float* result() const { return const_cast<float*>(c.data); }
};

// A 3x3 convolution without padding. Images have their channels last.
struct ConvolutionShape {
  size_t height = 0, width = 0, channels = 0;  // of the input
  size_t filters = 0;
};

// A convolution, its bias, ReLU, and 2x2 max pooling. Weights are [filter][channel][3][3].
class ConvPool {
 public:
  virtual ~ConvPool() = default;
  virtual void forward(size_t images, const float* weights, const float* bias, const float* x,
                       float* y) = 0;
  // Follows forward() on the same images. dx may be null.
  virtual void backward(size_t images, const float* weights, const float* x, const float* dy,
                        float* dweights, float* dbias, float* dx) = 0;
};

class MixedCompute;

class Compute {
 public:
  virtual ~Compute() = default;

  // Null on the host.
  virtual Device* device() = 0;
  // Zeroed, and aligned to a cache line.
  virtual Memory allocate(size_t bytes) = 0;
  // From and to the host or the device, after the work before it. The host's side is finished with
  // when it returns. Any thread may call it.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  // The most bytes that have been in use on a device.
  virtual size_t peak_bytes() const { return 0; }

  virtual void run(const Kernel& kernel) = 0;
  virtual void multiply(const Product& product) = 0;
  virtual std::unique_ptr<ConvPool> conv_pool(const ConvolutionShape& shape) = 0;
  // Null where nothing is kept in 16 bits.
  virtual MixedCompute* mixed() { return nullptr; }
};

// Values in a Compute's memory.
template <typename T>
class Array {
 public:
  explicit Array(Compute& compute, size_t size = 0) : compute_(&compute) { reserve(size); }

  // Makes room for at least `size`. The contents are lost if it has to grow.
  T* reserve(size_t size) {
    if (size <= size_) return data();
    clear();
    memory_ = compute_->allocate(size * sizeof(T));
    size_ = size;
    return data();
  }
  void clear() {
    memory_.reset();
    size_ = 0;
  }
  T* data() const { return static_cast<T*>(memory_.get()); }
  size_t size() const { return size_; }

  T* upload(const T* values, size_t count) {
    compute_->copy(reserve(count), values, count * sizeof(T));
    return data();
  }
  T* upload(const std::vector<T>& values) { return upload(values.data(), values.size()); }
  std::vector<T> download(size_t count) const {
    std::vector<T> values(count);
    compute_->copy(values.data(), data(), count * sizeof(T));
    return values;
  }

 private:
  Compute* compute_;
  Memory memory_;
  size_t size_ = 0;
};

// Rounds a product's a and b to its precision, into `room`, as 16-bit values or else as floats.
// Returns the product of those copies.
Product narrow_operands(Compute& compute, Product product, bool widened, Array<float>& room);

// `module` is the path of libsgang_cuda_compute.so. Throws Error, saying what is missing.
std::unique_ptr<Compute> open_compute(const std::string& module, Device& device);

}  // namespace sgang::cuda

// What that module exports.
extern "C" sgang::cuda::Compute* sgang_cuda_compute(sgang::cuda::Device* device);
