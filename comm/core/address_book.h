#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <span>

#include "comm/core/communicator.h"

namespace sgang::comm {

// Fetches the addresses of one generation's ranks from whoever issued it. Thread-safe.
class AddressBook {
 public:
  // `ask` sends a request, and must not wait for the answer.
  explicit AddressBook(std::function<void(std::vector<int> ranks)> ask) : ask_(std::move(ask)) {}

  // Waits for these ranks' addresses. Throws Broken after interrupt().
  std::vector<std::string> fetch(std::span<const int> ranks);

  void answer(int rank, std::string address);
  // Ends every fetch, present and future. The first cause is kept.
  void interrupt(const Broken& cause);

 private:
  std::function<void(std::vector<int>)> ask_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::string> answers_;
  std::optional<Broken> interruption_;
};

// The addresses of these ranks, fetched where the generation lacks them. May throw Broken.
std::vector<std::string> addresses_of(const Generation& generation, std::span<const int> ranks);

}  // namespace sgang::comm
