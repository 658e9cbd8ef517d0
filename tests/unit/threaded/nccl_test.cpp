// Against tests/comm/nccl_double.cpp. `./dev gpu-check` runs the real library.

#include <dlfcn.h>

#include <latch>
#include <numeric>

#include "../../comm/host_device.h"
#include "../../comm/suite.h"
#include "../../comm/threads.h"
#include "../support/support.h"
#include "comm/nccl/backend.h"

namespace sgang::test {
namespace {

HostDevice nccl_device;

std::vector<std::unique_ptr<comm::Backend>> nccl_backends(int size, size_t piece_bytes = 1 << 20) {
  std::vector<std::unique_ptr<comm::Backend>> backends(size);
  for (auto& backend : backends) backend = comm::make_nccl_backend(nccl_device, piece_bytes);
  return backends;
}

template <typename Function>
Function* of_double(const char* name) {
  void* const found = ::dlsym(::dlopen("libnccl.so.2", RTLD_NOW), name);
  if (found == nullptr) throw Error("this is the real NCCL; run the test through ctest");
  return reinterpret_cast<Function*>(found);
}

std::string nccl_calls(int rank) { return of_double<const char*(int)>("nccl_double_log")(rank); }

void forget_nccl_calls() {
  for (int rank = 0; rank < 3; ++rank) nccl_calls(rank);
}

std::string close_for_calls(Rank& self) {
  const int rank = self->rank();
  self.reset();
  return nccl_calls(rank);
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
  const size_t piece_bytes = GENERATE(4096, 1 << 20);
  forget_nccl_calls();
  const auto results = on_threads(nccl_backends(size, piece_bytes), [](Rank& self) {
    for (cuda::Device* device : std::array<cuda::Device*, 2>{&nccl_device, nullptr}) {
      check_operations(*self, device, 5003);
      check_fusion(*self, device);
    }
    return close_for_calls(self);
  });
  for (const std::string& calls : results) {
    CHECK_THAT(calls, Catch::StartsWith("Init ") && Catch::EndsWith(" Finalize Destroy") &&
                          !Contains("MISUSE"));
    CHECK_THAT(calls, Contains(" ReduceScatter ") && Contains(" AllGather ") &&
                          Contains(" Send Send Recv Recv "));
  }
}

TEST_CASE("an interruption aborts NCCL for a rank that is blocked, and does not itself wait") {
  const auto block_ends = of_double<void(bool)>("nccl_double_block_ends");
  forget_nccl_calls();
  const auto results = on_threads(nccl_backends(1), [&](Rank& self) {
    block_ends(true);
    self->interrupt(comm::Broken(7, "lost"));
    for (std::string calls; !calls.ends_with("Abort"); std::this_thread::yield())
      calls += nccl_calls(0);
    block_ends(false);
    self->run({.verb = comm::Verb::barrier});
    return "";
  });
  CHECK(results.front() == "lost [7]");
}

TEST_CASE("what another rank's aborted kernel has written is never taken for a result") {
  using comm::Verb;
  const Verb verb = GENERATE(Verb::allreduce, Verb::broadcast, Verb::send, Verb::barrier);
  const auto stall = of_double<int(size_t)>("nccl_double_stall");
  // A barrier is a roll call and nothing else.
  const size_t bytes = verb == Verb::barrier ? 3 * sizeof(int64_t) : 100;
  stall(bytes);
  const auto results = on_threads(nccl_backends(2), [&](Rank& self) {
    std::vector<uint8_t> values(bytes);
    const comm::Buffer buffer{values.data(), bytes, comm::DataType::byte, comm::Memory::device};
    const bool sends = verb == Verb::send && self->rank() == 0;
    const auto ticket = self->start({.verb = verb == Verb::send && !sends ? Verb::receive : verb,
                                     .buffer = buffer,
                                     .peer = sends ? 1 : 0});
    self->poll();
    if (self->rank() == 0) {
      while (stall(bytes) < 2) std::this_thread::yield();
      self->interrupt(comm::Broken(7, "lost"));
    }
    try {
      self->wait(ticket);
    } catch (const comm::Broken&) {
      self.reset();
      return "broken";
    }
    return "finished";
  });
  CHECK(results == std::vector<std::string>(2, "broken"));
}

TEST_CASE("NCCL's operations go on while their caller is elsewhere") {
  std::latch finished(1);
  const auto results = on_threads(nccl_backends(2), [&](Rank& self) {
    std::array<float, 2> values{1, 2};
    const auto start = [&](size_t i) {
      return self->start({comm::Verb::allreduce, comm::Buffer::of(std::span(&values[i], 1))});
    };
    start(0);
    const comm::Ticket last = start(1);
    // As in loss.item().
    if (self->rank() == 1) finished.wait();
    self->wait(last);
    if (self->rank() == 0) finished.count_down();
    return fmt::format("{} {}", values[0], values[1]);
  });
  CHECK(results == std::vector<std::string>(2, "2 4"));
}

TEST_CASE("a large buffer of the host's takes only one piece's room on the GPU") {
  struct Measured final : HostDevice {
    std::atomic<size_t> largest = 0;
    cuda::Memory allocate(size_t bytes) override {
      largest = std::max<size_t>(largest, bytes);
      return HostDevice::allocate(bytes);
    }
  };
  std::array<Measured, 2> devices;
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (Measured& device : devices) backends.push_back(comm::make_nccl_backend(device, 1000));
  const auto results = on_threads(backends, [](Rank& self) {
    std::vector<int32_t> values(2345);
    if (self->rank() == 0) std::iota(values.begin(), values.end(), 0);
    const auto buffer = comm::Buffer::of(std::span(values));
    self->run({.verb = self->rank() == 0 ? comm::Verb::send : comm::Verb::receive,
               .buffer = buffer,
               .peer = 1 - self->rank()});
    self->run({comm::Verb::allreduce, buffer});
    return std::to_string(std::reduce(values.begin(), values.end()));
  });
  CHECK(results == std::vector(2, std::to_string(2344 * 2345)));
  for (const Measured& device : devices) CHECK(device.largest == 1000);
}

TEST_CASE("NCCL's work follows the caller's stream, and is waited for on its own") {
  struct Watched final : HostDevice {
    std::string calls;
    int looks = 0;
    void* caller = &calls;

    void add(const std::string& call) { calls += nccl_calls(0) + " " + call + " "; }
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
  forget_nccl_calls();
  on_threads(backends, [&](Rank& self) {
    self->run({.verb = comm::Verb::barrier});
    device.calls.clear();
    float value = 0;
    self->run({.verb = comm::Verb::allreduce,
               .buffer = {&value, 1, comm::DataType::float32, comm::Memory::device},
               .stream = device.caller});
    return "";
  });
  CHECK_THAT(device.calls,
             Catch::Matches(" mark AllReduce end +look +look +hold AllReduce end +look +look "
                            "AllReduce end +look +look "));
}

TEST_CASE("after a loss the NCCL communicator is aborted, and the next is built from a new id") {
  const bool told = GENERATE(false, true);
  // ncclSystemError, ncclInternalError and ncclRemoteError.
  of_double<void(int)>("nccl_double_show_death_as")(GENERATE(2, 3, 6));
  forget_nccl_calls();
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
      return close_for_calls(self);
    }
    return "finished";
  });
  for (const int rank : {1, 2}) CHECK_THAT(first[rank], Catch::Matches("Init( AllReduce)+ Abort"));

  backends.erase(backends.begin());
  forget_nccl_calls();
  const auto second = on_threads(backends, [](Rank& self) {
    sum_once(*self);
    return close_for_calls(self);
  });
  // The operation lies between two roll calls.
  CHECK(second ==
        std::vector<std::string>(2, "Init AllReduce AllReduce AllReduce Finalize Destroy"));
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
