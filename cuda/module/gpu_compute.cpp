#include <algorithm>
#include <optional>

#include "cuda/module/check.h"
#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

bool is_on_device(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "tell where memory is");
  return attributes.type == cudaMemoryTypeDevice;
}

// The runtime that is linked into this module follows the context that Device makes current.
class GpuCompute final : public Compute, public MixedCompute {
 public:
  explicit GpuCompute(Device& device) : device_(device) {
    device_.activate();
    products_.emplace(*this);
  }

  Device* device() override { return &device_; }

  Memory allocate(size_t bytes) override {
    const Memory memory = device_.allocate(bytes);
    check(cudaMemsetAsync(memory.get(), 0, bytes, nullptr), "clear memory");
    peak_ = std::max(peak_, *in_use_ += bytes);
    return {memory.get(), [memory, bytes, in_use = in_use_](void*) { *in_use -= bytes; }};
  }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes == 0 || to == from) return;
    device_.copy(to, from, bytes, nullptr);
    if (!is_on_device(to) || !is_on_device(from)) device_.synchronize(nullptr);
  }

  size_t peak_bytes() const override { return peak_; }
  void run(const Kernel& kernel) override { launch(kernel); }
  void multiply(const Product& product) override { products_->multiply(product); }

  std::unique_ptr<ConvPool> conv_pool(const ConvolutionShape& shape) override {
    return make_cudnn_conv_pool(*this, cudnn(), shape);
  }

  MixedCompute* mixed() override { return this; }
  void run(const MixedKernel& kernel, DataType type) override { launch(kernel, type); }
  void multiply(const TypedProduct& product) override { products_->multiply(product); }

  bool can_attend(const AttentionShape& shape, bool drops) override {
    if (!attender_) attender_ = make_attender(*this, cudnn());
    return attender_ && attender_->can_attend(shape, drops);
  }
  void attend(const FusedAttention& attention) override {
    attender_->attend(attention, nullptr, nullptr);
  }
  void attend_backward(const FusedAttention& attention, const void* dcontext,
                       void* dprojections) override {
    attender_->attend(attention, dcontext, dprojections);
  }

 private:
  const Owned<cudnnHandle_t>& cudnn() {
    if (!cudnn_) cudnn_ = open_cudnn();
    return cudnn_;
  }

  Device& device_;
  std::shared_ptr<size_t> in_use_ = std::make_shared<size_t>();
  size_t peak_ = 0;
  std::optional<Products> products_;
  Owned<cudnnHandle_t> cudnn_;
  std::unique_ptr<Attender> attender_;
};

}  // namespace
}  // namespace sgang::cuda

extern "C" sgang::cuda::Compute* sgang_cuda_compute(sgang::cuda::Device* device) {
  return new sgang::cuda::GpuCompute(*device);
}

extern "C" void sgang_cuda_platform(std::string* text) {
  using sgang::cuda::check;
  using std::to_string;
  int index = 0;
  int toolkit = 0;
  cudaDeviceProp gpu{};
  check(cudaGetDevice(&index), "describe a GPU");
  check(cudaGetDeviceProperties(&gpu, index), "describe a GPU");
  check(cudaRuntimeGetVersion(&toolkit), "tell its release");
  *text = "a GPU of architecture " + to_string(gpu.major) + "." + to_string(gpu.minor) + " with " +
          to_string(gpu.multiProcessorCount) + " SMs, CUDA " + to_string(toolkit / 1000) + "." +
          to_string(toolkit % 1000 / 10) + ", cuBLASLt " + to_string(cublasLtGetVersion()) +
          " and cuDNN " + to_string(cudnnGetVersion());
}
