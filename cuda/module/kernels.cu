#include <algorithm>

#include "cuda/api/checksum.h"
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

__global__ void checksum_kernel(unsigned long long* total, const uint8_t* data, size_t bytes) {
  unsigned long long sum = 0;
  for (size_t i = first_index(); i < checksum_terms(bytes); i += stride())
    sum += checksum_term(data, bytes, i);
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % warpSize == 0) atomicAdd(total, sum);
}

}  // namespace

cudaError_t launch_checksum(uint64_t* sum, const void* data, size_t bytes, cudaStream_t stream) {
  // Many terms for each thread, and so few additions to the total.
  checksum_kernel<<<blocks_for(checksum_terms(bytes) / 64 + 1), threads, 0, stream>>>(
      reinterpret_cast<unsigned long long*>(sum), static_cast<const uint8_t*>(data), bytes);
  return cudaGetLastError();
}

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
