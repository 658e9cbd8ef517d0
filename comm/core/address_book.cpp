#include "comm/core/address_book.h"

#include <algorithm>

namespace sgang::comm {

std::vector<std::string> AddressBook::fetch(std::span<const int> ranks) {
  // Keeps an answer far below the largest message, however many ranks are wanted.
  constexpr size_t most_in_request = 256;
  std::vector<std::string> addresses;
  while (!ranks.empty()) {
    const std::span<const int> batch = ranks.first(std::min(ranks.size(), most_in_request));
    ranks = ranks.subspan(batch.size());
    ask_({batch.begin(), batch.end()});
    std::unique_lock lock(mutex_);
    for (const int rank : batch) {
      changed_.wait(lock, [&] { return interruption_ || answers_.contains(rank); });
      if (interruption_) throw Broken(*interruption_);
      addresses.push_back(answers_[rank]);
    }
  }
  return addresses;
}

void AddressBook::answer(int rank, std::string address) {
  const std::scoped_lock lock(mutex_);
  answers_[rank] = std::move(address);
  changed_.notify_all();
}

void AddressBook::interrupt(const Broken& cause) {
  const std::scoped_lock lock(mutex_);
  if (!interruption_) interruption_ = cause;
  changed_.notify_all();
}

std::vector<std::string> addresses_of(const Generation& generation, std::span<const int> ranks) {
  std::vector<std::string> addresses;
  std::vector<int> lacking;
  for (const int rank : ranks) {
    addresses.push_back(generation.members.at(rank).address);
    if (addresses.back().empty()) lacking.push_back(rank);
  }
  if (lacking.empty()) return addresses;
  if (!generation.address_book)
    throw Error("{} has no address", generation.members[lacking.front()].name);
  std::vector<std::string> fetched = generation.address_book->fetch(lacking);
  auto next = fetched.begin();
  for (std::string& address : addresses) {
    if (address.empty()) address = std::move(*next++);
  }
  return addresses;
}

}  // namespace sgang::comm
