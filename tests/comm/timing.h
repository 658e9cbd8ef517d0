#pragma once

// One way of timing an allreduce, for sgang and for its peer.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace sgang::test {

// Rank 0 prints "BYTES MICROSECONDS MEMCPY_MICROSECONDS" for each size in $SIZES, which has spaces
// between them. The time is the median of several batches.
template <typename Allreduce>
void time_every_size(int rank, const Allreduce& allreduce) {
  const auto seconds_for = [](size_t times, const auto& work) {
    const auto began = std::chrono::steady_clock::now();
    for (size_t i = 0; i < times; ++i) work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() /
           static_cast<double>(times);
  };
  char* sizes = std::getenv("SIZES");
  for (size_t bytes = 0; sizes != nullptr && (bytes = std::strtoul(sizes, &sizes, 10)) != 0;) {
    constexpr size_t huge_page = size_t{2} << 20;
    const size_t room = (2 * bytes / huge_page + 1) * huge_page;
    auto* const values = static_cast<float*>(std::aligned_alloc(huge_page, room));
    ::madvise(values, room, MADV_HUGEPAGE);
    std::memset(values, 0, room);
    const size_t count = bytes / sizeof(float);
    const size_t times = std::clamp<size_t>((size_t{16} << 20) / bytes, 1, 500);
    const auto median = [&](const auto& work) {
      std::vector<double> batches(bytes > (size_t{32} << 20) ? 4 : 10);
      for (double& batch : batches) batch = 1e6 * seconds_for(times, work);
      // The first warms up.
      std::sort(batches.begin() + 1, batches.end());
      return batches[batches.size() / 2];
    };
    const double reduced = median([&] { allreduce(values, count); });
    const double copied = median([&] {
      std::memcpy(values + count, values, bytes);
      asm volatile("" : : "r"(values) : "memory");
    });
    if (rank == 0) std::printf("%zu %.4f %.4f\n", bytes, reduced, copied);
    std::free(values);
  }
}

}  // namespace sgang::test
