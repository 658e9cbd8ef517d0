#include <barrier>
#include <future>
#include <thread>

#include "../support/support.h"
#include "comm/core/tree_sum.h"
#include "comm/ucx/backend.h"

namespace sgang::test {
namespace {

using comm::Buffer;
using comm::Verb;
using Rank = std::unique_ptr<comm::Communicator>;

// Runs `body` on a thread for each rank. Returns each rank's result, or the text of its Broken.
std::vector<std::string> on_ranks(int size, bool background,
                                  const std::function<std::string(Rank&)>& body) {
  const auto backend = comm::make_ucx_backend({background});
  comm::Generation generation{.number = 1};
  std::vector<std::unique_ptr<comm::Endpoint>> endpoints;
  for (int rank = 0; rank < size; ++rank) {
    endpoints.push_back(backend->open());
    generation.members.push_back(
        {rank + 10U, fmt::format("worker-{}", rank), endpoints.back()->address()});
  }
  std::vector<Rank> ranks;
  for (int rank = 0; rank < size; ++rank)
    ranks.push_back(endpoints[rank]->connect(generation, rank + 10));
  std::barrier all_done(size);
  std::vector<std::future<std::string>> futures;
  for (Rank& rank : ranks) {
    futures.push_back(std::async(std::launch::async, [&] {
      std::string result;
      try {
        result = body(rank);
      } catch (const comm::Broken& broken) {
        result = fmt::format("{} [{}]", broken.what(), broken.lost().value_or(0));
      }
      all_done.arrive_and_wait();
      rank.reset();
      return result;
    }));
  }
  std::vector<std::string> results;
  for (auto& future : futures) results.push_back(future.get());
  return results;
}

}  // namespace

TEST_CASE("operations on UCX give the right values, several at a time") {
  const int size = GENERATE(1, 2, 3, 5);
  const bool background = GENERATE(false, true);
  const auto results = on_ranks(size, background, [&](Rank& self) {
    const int rank = self->rank();
    std::vector<float> large(300'001, static_cast<float>(rank + 1));
    std::vector<int64_t> small(3, rank);
    std::vector<double> gathered(size);
    gathered[rank] = rank;
    std::vector<int32_t> root(50'000, rank);
    std::vector<int32_t> passed(1, rank);
    std::vector<int32_t> taken(1, -1);
    const int next = (rank + 1) % size;
    const int previous = (rank + size - 1) % size;
    for (const comm::Ticket ticket : {
             self->start({.verb = Verb::allreduce, .buffer = Buffer::of(std::span(large))}),
             self->start({Verb::allreduce, Buffer::of(std::span(small)), comm::Reduction::max}),
             self->start({.verb = Verb::allreduce}),
             self->start({.verb = Verb::allgather, .buffer = Buffer::of(std::span(gathered))}),
             self->start({.verb = Verb::broadcast,
                          .buffer = Buffer::of(std::span(root)),
                          .peer = size / 2}),
             self->start(
                 {.verb = Verb::send, .buffer = Buffer::of(std::span(passed)), .peer = next}),
             self->start(
                 {.verb = Verb::receive, .buffer = Buffer::of(std::span(taken)), .peer = previous}),
             self->start({.verb = Verb::barrier}),
         }) {
      self->wait(ticket);
    }
    const bool right = std::ranges::count(large, size * (size + 1) / 2) == std::ssize(large) &&
                       small == std::vector<int64_t>(3, size - 1) && gathered.back() == size - 1 &&
                       root == std::vector(50'000, size / 2) && taken[0] == previous;
    return right ? "right" : "wrong";
  });
  CHECK(results == std::vector<std::string>(size, "right"));
}

TEST_CASE("with background progress an operation finishes while its caller is elsewhere") {
  std::promise<void> peer_finished;
  const auto results = on_ranks(2, true, [&](Rank& self) {
    std::vector<float> values(1'000'000, 1);
    const auto ticket = self->start(
        {.verb = Verb::allreduce, .buffer = Buffer::of(std::span(values)), .timeout = 30s});
    if (self->rank() == 0) peer_finished.get_future().wait_for(40s);
    self->wait(ticket);
    if (self->rank() == 1) peer_finished.set_value();
    return std::to_string(std::ranges::count(values, 2));
  });
  CHECK(results == std::vector<std::string>(2, "1000000"));
}

TEST_CASE("one rank's news of a loss ends every rank's collective with that name") {
  const auto results = on_ranks(6, GENERATE(false, true), [](Rank& self) -> std::string {
    if (self->rank() == 2) return "gone";
    std::vector<float> values(100'000);
    const std::jthread supervisor([&] {
      if (self->rank() == 4) self->interrupt(comm::Broken(12, "lost worker-2 (as told)"));
    });
    self->run({.verb = Verb::allreduce, .buffer = Buffer::of(std::span(values)), .timeout = 30s});
    return "finished";
  });
  for (const int rank : {0, 1, 3, 4, 5}) {
    CHECK_THAT(results[rank], Catch::StartsWith("lost worker-2 (") && Catch::EndsWith("[12]"));
  }
}

TEST_CASE("an operation that passes its deadline says whom it waited for") {
  const auto results = on_ranks(2, false, [](Rank& self) {
    if (self->rank() == 0) self->run({.verb = Verb::barrier, .timeout = 50ms});
    return "finished";
  });
  CHECK(results[0] == "timed out after 0.05 s waiting for worker-1 [0]");
}

TEST_CASE("a tree sum has the same bits on any number of ranks") {
  const size_t leaves = GENERATE(1, 7, 8, 11);
  constexpr size_t count = 1001;
  Random random(12);
  std::vector<float> inputs;
  for (size_t i = 0; i < leaves * count; ++i)
    inputs.push_back(std::ldexp(random.real(), random.between(-9, 9)));
  // Neighbours in pairs, level by level.
  std::vector<float> wanted = inputs;
  for (size_t width = count; width < wanted.size(); width *= 2) {
    for (size_t left = 0; left + width < wanted.size(); left += 2 * width) {
      for (size_t i = 0; i < count; ++i) wanted[left + i] += wanted[left + width + i];
    }
  }
  for (const int size : {1, 2, 3, 5}) {
    const auto results = on_ranks(size, false, [&](Rank& self) {
      comm::TreeSum tree(leaves, count);
      const Share mine = tree.begin(*self);
      for (size_t leaf = mine.first; leaf < mine.first + mine.count; ++leaf) {
        std::copy_n(&inputs[leaf * count], count, tree.next());
        tree.push();
      }
      return std::equal(wanted.begin(), wanted.begin() + count, tree.finish()) ? "same"
                                                                               : "different";
    });
    CHECK(results == std::vector<std::string>(size, "same"));
  }
}

}  // namespace sgang::test
