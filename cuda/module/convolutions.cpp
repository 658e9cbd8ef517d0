#include "cuda/api/convolution.h"
#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

void check_cudnn(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Error(std::string("cuDNN cannot ") + action + ": " + cudnnGetErrorString(status));
}

template <typename Handle>
Owned<Handle> create(cudnnStatus_t (*make)(Handle*), cudnnStatus_t (*destroy)(Handle)) {
  Handle handle = nullptr;
  check_cudnn(make(&handle), "start");
  return {handle, destroy};
}

int as_int(size_t value) { return static_cast<int>(value); }

Owned<cudnnTensorDescriptor_t> describe_images(size_t images, size_t height, size_t width,
                                               size_t channels) {
  auto tensor = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  check_cudnn(
      cudnnSetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, as_int(images),
                                 as_int(channels), as_int(height), as_int(width)),
      "describe the images");
  return tensor;
}

template <typename Ranked>
struct Choice {
  decltype(Ranked::algo) algorithm;
  size_t workspace = 0;
};

// The best algorithm that always gives the same bits. `rank` and `size` are one direction's two
// questions, which take the same descriptors.
template <typename Ranked, typename Rank, typename Size, typename... Descriptors>
Choice<Ranked> choose(Rank rank, Size size, cudnnHandle_t handle, Descriptors... descriptors) {
  std::array<Ranked, 16> ranked{};
  int count = 0;
  check_cudnn(rank(handle, descriptors..., as_int(ranked.size()), &count, ranked.data()),
              "choose an algorithm");
  for (int i = 0; i < count; ++i) {
    Choice<Ranked> choice{ranked[i].algo};
    if (ranked[i].status == CUDNN_STATUS_SUCCESS && ranked[i].determinism == CUDNN_DETERMINISTIC &&
        size(handle, descriptors..., choice.algorithm, &choice.workspace) == CUDNN_STATUS_SUCCESS) {
      return choice;
    }
  }
  throw Error("cuDNN has no deterministic algorithm for this convolution");
}

class CudnnConvPool final : public PlainConvPool {
 public:
  CudnnConvPool(Compute& compute, Owned<cudnnHandle_t> handle, const ConvolutionShape& sizes)
      : PlainConvPool(compute, sizes), handle_(std::move(handle)), workspace_(compute) {
    check_cudnn(cudnnSetFilter4dDescriptor(filter_.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC,
                                           as_int(sizes.filters), as_int(sizes.channels), 3, 3),
                "describe the filters");
    check_cudnn(cudnnSetConvolution2dDescriptor(convolution_.get(), 0, 0, 1, 1, 1, 1,
                                                CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT),
                "describe a convolution");
    // By default it would round to TF32.
    check_cudnn(cudnnSetConvolutionMathType(convolution_.get(), CUDNN_FMA_MATH), "compute in fp32");
  }

 private:
  struct Plan {
    Owned<cudnnTensorDescriptor_t> x, y;
    Choice<cudnnConvolutionFwdAlgoPerf_t> forward;
    Choice<cudnnConvolutionBwdDataAlgoPerf_t> to_input;
    Choice<cudnnConvolutionBwdFilterAlgoPerf_t> to_filters;
  };

  const Plan& plan_for(size_t images) {
    if (const auto known = plans_.find(images); known != plans_.end()) return known->second;
    const auto [height, width, channels, filters] = shape();
    const auto x = describe_images(images, height, width, channels);
    const auto y = describe_images(images, height - 2, width - 2, filters);
    return plans_[images] = {
               x, y,
               choose<cudnnConvolutionFwdAlgoPerf_t>(
                   cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionForwardWorkspaceSize,
                   handle_.get(), x.get(), filter_.get(), convolution_.get(), y.get()),
               choose<cudnnConvolutionBwdDataAlgoPerf_t>(
                   cudnnGetConvolutionBackwardDataAlgorithm_v7,
                   cudnnGetConvolutionBackwardDataWorkspaceSize, handle_.get(), filter_.get(),
                   y.get(), convolution_.get(), x.get()),
               choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
                   cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                   cudnnGetConvolutionBackwardFilterWorkspaceSize, handle_.get(), x.get(), y.get(),
                   convolution_.get(), filter_.get())};
  }

  void convolve(size_t images, const float* x, const float* filters, float* y) override {
    const Plan& plan = plan_for(images);
    const auto [algorithm, bytes] = plan.forward;
    check_cudnn(cudnnConvolutionForward(handle_.get(), &one, plan.x.get(), x, filter_.get(),
                                        filters, convolution_.get(), algorithm,
                                        workspace_.reserve(bytes), bytes, &zero, plan.y.get(), y),
                "convolve");
  }

  void to_input(size_t images, const float* dy, const float* filters, float* dx) override {
    const Plan& plan = plan_for(images);
    const auto [algorithm, bytes] = plan.to_input;
    check_cudnn(
        cudnnConvolutionBackwardData(handle_.get(), &one, filter_.get(), filters, plan.y.get(), dy,
                                     convolution_.get(), algorithm, workspace_.reserve(bytes),
                                     bytes, &zero, plan.x.get(), dx),
        "take a gradient back through a convolution");
  }

  void to_filters(size_t images, const float* x, const float* dy, float* dfilters) override {
    const Plan& plan = plan_for(images);
    const auto [algorithm, bytes] = plan.to_filters;
    check_cudnn(cudnnConvolutionBackwardFilter(
                    handle_.get(), &one, plan.x.get(), x, plan.y.get(), dy, convolution_.get(),
                    algorithm, workspace_.reserve(bytes), bytes, &zero, filter_.get(), dfilters),
                "find the gradient of a convolution's filters");
  }

  static constexpr float zero = 0;
  static constexpr float one = 1;

  Owned<cudnnHandle_t> handle_;
  Owned<cudnnFilterDescriptor_t> filter_ =
      create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionDescriptor_t> convolution_ =
      create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  Array<char> workspace_;
  std::map<size_t, Plan> plans_;
};

}  // namespace

Owned<cudnnHandle_t> open_cudnn() { return create(cudnnCreate, cudnnDestroy); }

std::unique_ptr<ConvPool> make_cudnn_conv_pool(Compute& compute, Owned<cudnnHandle_t> handle,
                                               const ConvolutionShape& shape) {
  return std::make_unique<CudnnConvPool>(compute, std::move(handle), shape);
}

}  // namespace sgang::cuda
