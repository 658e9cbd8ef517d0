// Runs the kernels of cuda/api/mixed_kernels.h on a GPU, with a thread for each pack.

#include "cuda/module/check.h"
#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

constexpr unsigned warp = 32;
constexpr unsigned most_threads = ByStrips::widest / pack_size;
constexpr unsigned pack_threads = 128;

__device__ float from_lane(float value, unsigned mask) { return __shfl_xor_sync(~0U, value, mask); }
__device__ Pair from_lane(Pair value, unsigned mask) {
  return {from_lane(value.first, mask), from_lane(value.second, mask)};
}

struct StripTeam {
  struct Held {
    Pack pack;
    __device__ Pack& operator[](uint32_t /*column*/) { return pack; }
  };

  uint32_t width;

  template <typename Work>
  __device__ void each(const Work& work) const {
    if (threadIdx.x * pack_size < width) work(threadIdx.x * pack_size);
  }
  template <typename T, typename Term, typename Combine>
  __device__ T fold(T value, const Term& term, const Combine& join) const {
    __shared__ T by_warp[most_threads / warp];
    each([&](uint32_t column) { value = term(column); });
    for (unsigned mask = warp / 2; mask > 0; mask /= 2) value = join(value, from_lane(value, mask));
    // The last fold's terms may still be being read.
    __syncthreads();
    if (threadIdx.x % warp == 0) by_warp[threadIdx.x / warp] = value;
    __syncthreads();
    value = by_warp[0];
#pragma unroll 1
    for (unsigned other = 1; other < blockDim.x / warp; ++other)
      value = join(value, by_warp[other]);
    return value;
  }
  template <typename Term>
  __device__ auto sum(const Term& term) const {
    using T = decltype(term(0));
    return fold(T{}, term, [](T a, T b) { return a + b; });
  }
  template <typename Term>
  __device__ float largest(const Term& term) const {
    return fold(-INFINITY, term, [](float a, float b) { return fmaxf(a, b); });
  }
  template <typename Work>
  __device__ void once(const Work& work) const {
    if (threadIdx.x == 0) work();
  }
  __device__ Held hold() const { return {}; }
};

template <typename T, typename Form>
__global__ void __launch_bounds__(most_threads) strips_kernel(Form kernel) {
  kernel.template run<T>(StripTeam{kernel.width}, blockIdx.x);
}

template <typename T, typename Form>
__global__ void __launch_bounds__(pack_threads) packs_kernel(Form kernel, size_t count) {
  const size_t index = size_t{blockIdx.x} * pack_threads + threadIdx.x;
  const uint32_t across = kernel.width / pack_size;
  if (index < count) kernel.template run<T>(index / across, index % across * pack_size);
}

template <typename T>
struct StripLauncher {
  template <typename Form>
  void operator()(const Form& kernel) const {
    if (kernel.rows == 0) return;
    const unsigned across = kernel.width / pack_size;
    if constexpr (std::is_base_of_v<ByStrips, Form>) {
      strips_kernel<T><<<kernel.strips(), (across + warp - 1) / warp * warp>>>(kernel);
    } else {
      const size_t count = kernel.strips() * across;
      packs_kernel<T><<<(count + pack_threads - 1) / pack_threads, pack_threads>>>(kernel, count);
    }
    check(cudaGetLastError(), "start a kernel");
  }
};

}  // namespace

void launch(const MixedKernel& kernel, DataType type) {
  if (type == DataType::float16) return std::visit(StripLauncher<Half>{}, kernel);
  std::visit(StripLauncher<BFloat16>{}, kernel);
}

}  // namespace sgang::cuda
