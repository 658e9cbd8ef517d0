#include <latch>
#include <thread>

#include "../../comm/host_device.h"
#include "../../comm/suite.h"
#include "../../comm/threads.h"
#include "../support/support.h"
#include "comm/core/staging.h"
#include "comm/core/tree_sum.h"
#include "comm/ucx/backend.h"
#include "comm/ucx/shared_memory.h"

namespace sgang::test {
namespace {

using comm::Buffer;
using comm::Verb;

// `hosts` has a letter for each rank. Those with the same share memory.
std::vector<std::unique_ptr<comm::Backend>> ucx_backends(std::string_view hosts,
                                                         comm::UcxOptions options = {}) {
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (const char host : hosts) {
    options.host = host;
    backends.push_back(comm::make_ucx_backend(options));
  }
  return backends;
}

}  // namespace

TEST_CASE("every algorithm on UCX passes the suite") {
  using enum comm::Algorithm;
  const auto [hosts, algorithm, background] =
      GENERATE(table<std::string, comm::Algorithm, bool>({{"a", by_size, false},
                                                          {"aa", by_size, true},
                                                          {"ab", by_size, false},
                                                          {"aaa", ring, false},
                                                          {"aaa", exchange, false},
                                                          {"abc", doubling, true},
                                                          {"abab", two_level, false},
                                                          {"aaabb", two_level, false},
                                                          {"aabbc", ring, true}}));
  CAPTURE(hosts, algorithm, background);
  const auto results = on_threads(ucx_backends(hosts, {background, algorithm}), [](Rank& self) {
    check_operations(*self, nullptr, 40'009);
    check_fusion(*self, nullptr);
    return "right";
  });
  CHECK(results == std::vector<std::string>(hosts.size(), "right"));
}

TEST_CASE("an exchange is right however its parts fall on the loans") {
  constexpr size_t loan = comm::ucx::SharedMemory::largest_loan / sizeof(float);
  const std::string hosts = GENERATE("aa", "aaa");
  const auto results = on_threads(ucx_backends(hosts, {}), [&](Rank& self) {
    // With one value more, the first rank's part may have a fragment more than the others'.
    for (const size_t part : {loan, 2 * loan, 2 * loan + 700, 5 * loan - 3}) {
      check_size(*self, nullptr, comm::DataType::float32, part * hosts.size() + 1,
                 comm::Reduction::sum);
    }
    return "right";
  });
  CHECK(results == std::vector<std::string>(hosts.size(), "right"));
}

TEST_CASE("device memory is staged through the host") {
  HostDevice device;
  auto backends = ucx_backends("aab");
  for (auto& backend : backends) backend = comm::with_staging(std::move(backend), device);
  const auto results = on_threads(backends, [&](Rank& self) {
    check_operations(*self, &device, 5003);
    check_fusion(*self, &device);
    return "right";
  });
  CHECK(results == std::vector<std::string>(3, "right"));
}

TEST_CASE("ranks that disagree all get an error that says how") {
  const std::string hosts = GENERATE("aa", "aaa", "ab", "aabbc");
  for (int way = 0; way < ways_to_disagree; ++way) {
    CAPTURE(hosts, way);
    for (const std::string& result : on_threads(
             ucx_backends(hosts), [&](Rank& self) { return provoke_disagreement(*self, way); })) {
      CHECK_THAT(result, Catch::StartsWith("the ranks disagree: worker-"));
      if (way == 0) CHECK_THAT(result, Contains("of 100 float32") && Contains("of 50000 float32"));
    }
  }
}

TEST_CASE("a stall report names the ranks that have not come, and only those") {
  std::promise<std::string> report;
  const std::shared_future<std::string> reported = report.get_future();
  std::once_flag once;
  std::latch started(3);
  const comm::UcxOptions options{.stall_warning = 1s, .report = [&](const std::string& text) {
                                   std::call_once(once, [&] { report.set_value(text); });
                                 }};
  const auto results = on_threads(ucx_backends("aabbc", options), [&](Rank& self) {
    if (self->rank() == 0 || self->rank() == 3) {
      std::shared_future(reported).wait_for(60s);
    } else {
      started.arrive_and_wait();
    }
    self->run({.verb = Verb::barrier});
    return "finished";
  });
  CHECK(results == std::vector<std::string>(5, "finished"));
  CHECK_THAT(reported.get(),
             Catch::Matches("warning: a barrier has waited .* s for worker-0, worker-3"));
}

TEST_CASE("with background progress an operation finishes while its caller is elsewhere") {
  std::promise<void> peer_finished;
  const auto results = on_threads(ucx_backends(GENERATE("aa", "ab"), {true}), [&](Rank& self) {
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
  const auto results =
      on_threads(ucx_backends("aabbbc", {GENERATE(false, true)}), [](Rank& self) -> std::string {
        if (self->rank() == 2) return "gone";
        std::vector<float> values(100'000);
        const std::jthread supervisor([&] {
          if (self->rank() == 4) self->interrupt(comm::Broken(12, "lost worker-2 (as told)"));
        });
        self->run(
            {.verb = Verb::allreduce, .buffer = Buffer::of(std::span(values)), .timeout = 30s});
        return "finished";
      });
  for (const int rank : {0, 1, 3, 4, 5}) {
    CHECK_THAT(results[rank], Catch::StartsWith("lost worker-2 (") && Catch::EndsWith("[12]"));
  }
}

TEST_CASE("an operation that passes its deadline says whom it waited for") {
  const auto results = on_threads(ucx_backends("aa"), [](Rank& self) {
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
    const auto results =
        on_threads(ucx_backends(std::string("aabbc").substr(0, size)), [&](Rank& self) {
          comm::TreeSum tree(leaves, count);
          const Share mine = tree.begin(*self);
          for (size_t leaf = mine.first; leaf < mine.first + mine.count; ++leaf) {
            std::copy_n(&inputs[leaf * count], count, static_cast<float*>(tree.next().data));
            tree.push();
          }
          const auto* const sum = static_cast<const float*>(tree.finish().data);
          return std::equal(sum, sum + count, wanted.begin()) ? "same" : "different";
        });
    CHECK(results == std::vector<std::string>(size, "same"));
  }
}

}  // namespace sgang::test
