// Runs the kernels of cuda/api on a GPU, with a block of threads as the team.

#include <algorithm>

#include "cuda/module/check.h"
#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

constexpr unsigned warp = 32;
constexpr unsigned most_warps = 32;
constexpr unsigned most_threads = warp * most_warps;

struct BlockTeam {
  template <typename Work>
  __device__ void each(size_t count, const Work& work) const {
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) work(i);
  }

  template <typename T, typename Term, typename Combine>
  __device__ T fold(size_t count, T value, const Term& term, const Combine& join) const {
    __shared__ T by_warp[most_warps];
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) value = join(value, term(i));
    for (unsigned distance = warp / 2; distance > 0; distance /= 2) {
      value = join(value, __shfl_down_sync(~0U, value, distance));
    }
    // The last fold's results may still be being read.
    __syncthreads();
    if (threadIdx.x % warp == 0) by_warp[threadIdx.x / warp] = value;
    __syncthreads();
    value = by_warp[0];
    for (unsigned other = 1; other < blockDim.x / warp; ++other)
      value = join(value, by_warp[other]);
    return value;
  }

  template <typename Term>
  __device__ auto sum(size_t count, const Term& term) const {
    using T = decltype(term(size_t{}));
    return fold(count, T{}, term, [](T a, T b) { return a + b; });
  }
  template <typename Term>
  __device__ auto largest(size_t count, const Term& term) const {
    using T = decltype(term(size_t{}));
    return fold(count, least_of<T>(), term, [](T a, T b) { return b > a ? b : a; });
  }
  template <typename Work>
  __device__ void once(const Work& work) const {
    if (threadIdx.x == 0) work();
  }
};

template <typename Rows>
__global__ void __launch_bounds__(most_threads) rows_kernel(Rows kernel) {
  for (size_t row = blockIdx.x; row < kernel.rows; row += gridDim.x) kernel(BlockTeam{}, row);
}

// A block takes `across` columns, and each of its threads every so-many-th row of one.
template <unsigned across, typename Columns>
__global__ void __launch_bounds__(most_threads) columns_kernel(Columns kernel) {
  constexpr unsigned down = most_threads / across;
  __shared__ float parts[down][across];
  const size_t column = size_t{blockIdx.x} * across + threadIdx.x;
  float sum = 0;
  if (column < kernel.width) {
#pragma unroll 8
    for (size_t row = threadIdx.y; row < kernel.rows; row += down) sum += kernel.term(row, column);
  }
  for (unsigned half = down / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) parts[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += parts[threadIdx.y + half][threadIdx.x];
  }
  if (threadIdx.y == 0 && column < kernel.width) kernel.sums[column] = sum;
}

template <unsigned across, typename Columns>
void launch_columns(const Columns& kernel) {
  columns_kernel<across>
      <<<(kernel.width + across - 1) / across, dim3(across, most_threads / across)>>>(kernel);
}

struct Launcher {
  template <typename Form>
  void operator()(const Form& kernel) const {
    if (kernel.rows == 0 || kernel.width == 0) return;
    if constexpr (std::is_base_of_v<ByColumns, Form>) {
      // Narrow blocks, so that a narrow matrix has enough of them; and wide ones for few rows.
      if (kernel.width < 2048) {
        launch_columns<8>(kernel);
      } else if (kernel.rows > 128) {
        launch_columns<warp>(kernel);
      } else {
        launch_columns<256>(kernel);
      }
    } else {
      // About four values for each thread, but one where a row's work may be long.
      const unsigned warps_across = (kernel.width + warp - 1) / warp;
      const unsigned threads =
          warp * (std::is_same_v<Form, Scatter> || kernel.width > 4 * Flat::chunk
                      ? std::min(warps_across, most_warps)
                      : std::clamp(warps_across / 4, 1U, 8U));
      rows_kernel<<<static_cast<unsigned>(std::min<size_t>(kernel.rows, 1 << 20)), threads>>>(
          kernel);
    }
    check(cudaGetLastError(), "start a kernel");
  }
};

}  // namespace

void launch(const Kernel& kernel) { std::visit(Launcher{}, kernel); }

}  // namespace sgang::cuda
