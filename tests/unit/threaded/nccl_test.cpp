// Against tests/comm/nccl_double.cpp. `./dev gpu-check` runs the real library.

#include <dlfcn.h>

#include <latch>

#include "../../comm/host_device.h"
#include "../../comm/suite.h"
#include "../../comm/threads.h"
#include "../support/support.h"
#include "comm/nccl/backend.h"

namespace sgang::test {
namespace {

HostDevice nccl_device;

std::vector<std::unique_ptr<comm::Backend>> nccl_backends(int size) {
  std::vector<std::unique_ptr<comm::Backend>> backends(size);
  for (auto& backend : backends) backend = comm::make_nccl_backend(nccl_device);
  return backends;
}

std::string nccl_calls() {
  void* const library = ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
  auto* const log = reinterpret_cast<const char* (*)()>(::dlsym(library, "nccl_double_log"));
  return log != nullptr ? log() : "this is the real NCCL; run the test through ctest";
}

void sum_once(comm::Communicator& communicator, Duration timeout = 30s) {
  static thread_local std::array<float, 3> values;
  values.fill(1);
  communicator.run({.verb = comm::Verb::allreduce,
                    .buffer = comm::Buffer::of(std::span(values)),
                    .timeout = timeout});
  if (values[2] != static_cast<float>(communicator.size())) throw Error("a wrong sum");
}

}  // namespace

TEST_CASE("the NCCL back end passes the suite, and makes no call that NCCL forbids") {
  const int size = GENERATE(1, 2, 3);
  const auto results = on_threads(nccl_backends(size), [](Rank& self) {
    for (cuda::Device* device : std::array<cuda::Device*, 2>{&nccl_device, nullptr}) {
      check_operations(*self, device, 5003);
      check_fusion(*self, device);
    }
    self.reset();
    return nccl_calls();
  });
  for (const std::string& calls : results) {
    CHECK_THAT(calls, Catch::StartsWith("Init ") && Catch::EndsWith(" Finalize Destroy") &&
                          !Contains("MISUSE"));
    CHECK_THAT(calls,
               Contains(" ReduceScatter ") && Contains(" AllGather ") && Contains(" Send Recv "));
  }
}

TEST_CASE("an interruption aborts NCCL at once, since the rank's thread may be blocked in CUDA") {
  HostDevice device;
  std::vector<std::unique_ptr<comm::Backend>> backends;
  backends.push_back(comm::make_nccl_backend(device));
  std::string calls;
  const auto results = on_threads(backends, [&](Rank& self) {
    std::thread([&] {
      self->interrupt(comm::Broken(7, "lost"));
      calls = nccl_calls();
    }).join();
    self->run({.verb = comm::Verb::barrier});
    return "";
  });
  CHECK_THAT(calls, Contains("Abort"));
  CHECK(results.front() == "lost [7]");
}

TEST_CASE("NCCL's work follows the caller's stream, and is waited for on its own") {
  struct Watched final : HostDevice {
    std::string calls;
    int looks = 0;
    void* caller = &calls;

    void add(const std::string& call) { calls += nccl_calls() + " " + call + " "; }
    void record(const cuda::Event& /*event*/, void* stream) override {
      add(stream == caller ? "mark" : "end");
    }
    void hold(void* stream, const cuda::Event& /*event*/) override {
      add(stream == caller ? "wrong" : "hold");
    }
    bool reached(const cuda::Event& /*event*/) override {
      add("look");
      return ++looks % 2 == 0;
    }
  } device;
  std::vector<std::unique_ptr<comm::Backend>> backends;
  backends.push_back(comm::make_nccl_backend(device));
  on_threads(backends, [&](Rank& self) {
    float value = 0;
    self->run({.verb = comm::Verb::allreduce,
               .buffer = {&value, 1, comm::DataType::float32, comm::Memory::device},
               .stream = device.caller});
    return "";
  });
  CHECK_THAT(
      device.calls,
      Catch::Matches("Init mark AllReduce end +look +look +hold AllReduce end +look +look "));
}

TEST_CASE("after a loss the NCCL communicator is aborted, and the next is built from a new id") {
  const bool told = GENERATE(false, true);
  auto backends = nccl_backends(3);
  std::latch summed(3);
  const auto first = on_threads(backends, [&](Rank& self) -> std::string {
    sum_once(*self);
    summed.arrive_and_wait();
    if (self->rank() == 0) {
      if (!told) self.reset();
      return "gone";
    }
    std::array<float, 1> value{};
    const auto ticket =
        self->start({.verb = comm::Verb::allreduce, .buffer = comm::Buffer::of(std::span(value))});
    if (told) self->interrupt(comm::Broken(10, "lost worker-0"));
    try {
      self->wait(ticket);
    } catch (const comm::Broken&) {
      self.reset();
    }
    return nccl_calls();
  });
  // Each operation is the ranks' comparison, and then its own.
  CHECK(first[1] == "Init AllReduce AllReduce AllReduce Abort");
  CHECK(first[2] == first[1]);

  backends.erase(backends.begin());
  const auto second = on_threads(backends, [](Rank& self) {
    sum_once(*self);
    self.reset();
    return nccl_calls();
  });
  CHECK(second == std::vector<std::string>(2, "Init AllReduce AllReduce Finalize Destroy"));
}

TEST_CASE("on NCCL, a rank that never comes and ranks that disagree are errors") {
  const auto late = on_threads(nccl_backends(2), [](Rank& self) {
    if (self->rank() == 0) sum_once(*self, 50ms);
    return "";
  });
  CHECK(late[0] == "timed out after 0.05 s in an allreduce (sum) of 3 float32 [0]");
  for (int way = 0; way < ways_to_disagree; ++way) {
    const auto results =
        on_threads(nccl_backends(3), [&](Rank& self) { return provoke_disagreement(*self, way); });
    for (const std::string& result : results)
      CHECK_THAT(result, Catch::StartsWith("the ranks disagree"));
  }
}

}  // namespace sgang::test
