#include <algorithm>

#include "cuda/module/kernels.h"

namespace sgang::cuda {
namespace {

constexpr unsigned threads = 256;

// Enough to fill any GPU. Each thread takes every so-many-th value, so any count fits.
unsigned blocks_for(size_t count) {
  return static_cast<unsigned>(std::min<size_t>((count + threads - 1) / threads, 8192));
}

__device__ size_t first_index() { return size_t{blockIdx.x} * threads + threadIdx.x; }
__device__ size_t stride() { return size_t{gridDim.x} * threads; }

template <typename To, typename From>
__global__ void convert_kernel(To* to, const From* from, size_t count, double scale) {
  for (size_t i = first_index(); i < count; i += stride()) to[i] = scaled<To>(from[i], scale);
}

template <Reduction How, typename T>
__global__ void reduce_kernel(T* into, const T* from, size_t count) {
  for (size_t i = first_index(); i < count; i += stride()) into[i] = combine<How>(into[i], from[i]);
}

}  // namespace

cudaError_t launch_convert(void* to, DataType to_type, const void* from, DataType from_type,
                           size_t count, double scale, cudaStream_t stream) {
  return with_type(to_type, [&](auto to_value) {
    using To = decltype(to_value);
    return with_type(from_type, [&](auto from_value) {
      using From = decltype(from_value);
      if constexpr (std::is_integral_v<To> || std::is_integral_v<From>) {
        return cudaErrorInvalidValue;
      } else {
        convert_kernel<<<blocks_for(count), threads, 0, stream>>>(
            static_cast<To*>(to), static_cast<const From*>(from), count, scale);
        return cudaGetLastError();
      }
    });
  });
}

cudaError_t launch_reduce(void* into, const void* from, size_t count, DataType type,
                          Reduction reduction, cudaStream_t stream) {
  return with_type(type, [&](auto value) {
    using T = decltype(value);
    auto* kernel = reduce_kernel<Reduction::sum, T>;
    if (reduction == Reduction::min) kernel = reduce_kernel<Reduction::min, T>;
    if (reduction == Reduction::max) kernel = reduce_kernel<Reduction::max, T>;
    kernel<<<blocks_for(count), threads, 0, stream>>>(static_cast<T*>(into),
                                                      static_cast<const T*>(from), count);
    return cudaGetLastError();
  });
}

}  // namespace sgang::cuda
