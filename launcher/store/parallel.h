#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace sgang::store {

// For reading many records. On NFS each read is a round trip, so more threads than cores are worth
// having. `work` must not throw.
inline void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work) {
  // Items go in batches, since adjacent results share cache lines.
  constexpr size_t turn = 16;
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t first = 0; (first = next.fetch_add(turn)) < count;) {
      for (size_t i = first; i < std::min(first + turn, count); ++i) work(i);
    }
  };
  std::vector<std::jthread> threads;
  while (threads.size() < std::min<size_t>(count / 64, 7)) threads.emplace_back(take_turns);
  take_turns();
}

}  // namespace sgang::store
