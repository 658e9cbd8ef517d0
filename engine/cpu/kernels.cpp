#include "engine/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engine/cpu/threads.h"

namespace sgang::engine {
namespace {

constexpr size_t lanes = 16;
// Fewer values are not worth waking another thread for.
constexpr size_t least_for_a_thread = 16384;

struct VectorTeam {
  template <typename Work>
  void each(size_t count, const Work& work) const {
#pragma GCC ivdep
    for (size_t i = 0; i < count; ++i) work(i);
  }

  // A running result for each lane, so that the order is the same on any width of vector.
  template <typename T, typename Term, typename Combine>
  T fold(size_t count, T start, const Term& term, const Combine& combine) const {
    std::array<T, lanes> parts;
    parts.fill(start);
    size_t first = 0;
    for (; first + lanes <= count; first += lanes) {
#pragma omp simd
      for (size_t i = 0; i < lanes; ++i) parts[i] = combine(parts[i], term(first + i));
    }
    for (size_t i = 0; first + i < count; ++i) parts[i] = combine(parts[i], term(first + i));
    std::array<T, lanes / 2> halves;
    for (size_t i = 0; i < halves.size(); ++i) halves[i] = combine(parts[i], parts[i + lanes / 2]);
    std::array<T, lanes / 4> last;
    for (size_t i = 0; i < last.size(); ++i) last[i] = combine(halves[i], halves[i + lanes / 4]);
    return combine(combine(last[0], last[2]), combine(last[1], last[3]));
  }

  template <typename Term>
  auto sum(size_t count, const Term& term) const {
    return fold(count, decltype(term(0)){}, term, [](auto a, auto b) { return a + b; });
  }
  template <typename Term>
  auto largest(size_t count, const Term& term) const {
    return fold(count, cuda::least_of<decltype(term(0))>(), term,
                [](auto a, auto b) { return b > a ? b : a; });
  }
  template <typename Work>
  void once(const Work& work) const {
    work();
  }
};

// The kernel is a copy, so that the compiler knows that no store changes it.
template <typename Kernel>
[[gnu::flatten]] SGANG_VECTORIZED void run_rows(const Kernel& given, Share rows) {
  const Kernel kernel = given;
  for (size_t row = rows.first; row < rows.first + rows.count; ++row) kernel(VectorTeam{}, row);
}

template <typename Kernel>
[[gnu::flatten]] SGANG_VECTORIZED void run_columns(const Kernel& given, Share columns) {
  const Kernel kernel = given;
  float* const sums = kernel.sums + columns.first;
  std::fill_n(sums, columns.count, 0.0F);
  for (size_t row = 0; row < kernel.rows; ++row) {
    VectorTeam{}.each(columns.count,
                      [&](size_t i) { sums[i] += kernel.term(row, columns.first + i); });
  }
}

template <typename Kernel>
void run_on_threads(const Kernel& kernel) {
  if (kernel.rows == 0 || kernel.width == 0) return;
  if constexpr (std::is_base_of_v<cuda::ByColumns, Kernel>) {
    parallel_for(divide_up(kernel.width, lanes), divide_up(least_for_a_thread, kernel.rows * lanes),
                 [&](Share lines) {
                   const size_t first = lines.first * lanes;
                   run_columns(kernel,
                               {first, std::min(lines.count * lanes, kernel.width - first)});
                 });
  } else {
    parallel_for(kernel.rows, divide_up(least_for_a_thread, kernel.width),
                 [&](Share rows) { run_rows(kernel, rows); });
  }
}

}  // namespace

cuda::Memory HostKernels::allocate(size_t bytes) { return allocate_zeros(bytes); }

void HostKernels::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

void HostKernels::run(const cuda::Kernel& kernel) {
  std::visit([](const auto& each) { run_on_threads(each); }, kernel);
}

SGANG_VECTORIZED bool all_finite(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  return largest < std::bit_cast<int32_t>(INFINITY);
}

}  // namespace sgang::engine
