#pragma once

#include <barrier>
#include <functional>
#include <future>

#include "comm/core/communicator.h"

namespace sgang::test {

using Rank = std::unique_ptr<comm::Communicator>;

// Runs `body` on a thread for each back end, as the ranks of one generation, with ids from 10.
// Returns each rank's result, or the text of its error.
inline std::vector<std::string> on_threads(
    const std::vector<std::unique_ptr<comm::Backend>>& backends,
    const std::function<std::string(Rank&)>& body) {
  comm::Generation generation{.number = 1};
  std::vector<std::unique_ptr<comm::Endpoint>> endpoints;
  for (size_t rank = 0; rank < backends.size(); ++rank) {
    endpoints.push_back(backends[rank]->open());
    generation.members.push_back({rank + 10, "worker-" + std::to_string(rank),
                                  endpoints.back()->address(), endpoints.back()->host()});
  }
  std::barrier all_done(std::ssize(backends));
  const auto run = [&](size_t number) {
    Rank rank = endpoints[number]->connect(generation, number + 10);
    std::string result;
    try {
      result = body(rank);
    } catch (const comm::Broken& broken) {
      result = fmt::format("{} [{}]", broken.what(), broken.lost().value_or(0));
    } catch (const std::exception& error) {
      result = error.what();
    }
    all_done.arrive_and_wait();
    return result;
  };
  std::vector<std::future<std::string>> futures;
  for (size_t rank = 0; rank < backends.size(); ++rank)
    futures.push_back(std::async(std::launch::async, run, rank));
  std::vector<std::string> results;
  for (auto& future : futures) results.push_back(future.get());
  return results;
}

}  // namespace sgang::test
