// What is left of a sum or a communicator after a call has thrown.

#include "../../comm/host_device.h"
#include "../../comm/threads.h"
#include "../support/support.h"
#include "comm/core/fusion.h"
#include "comm/core/library.h"
#include "comm/core/staging.h"
#include "comm/core/tree_sum.h"
#include "comm/ucx/backend.h"

namespace sgang::test {
namespace {

// The first of some ranks. Its operations move nothing, and it breaks after `calls_left` calls.
class Fragile final : public comm::Communicator {
 public:
  Fragile(uint64_t number, size_t size) : generation_{number, std::vector<comm::Member>(size)} {}

  const comm::Generation& generation() const override { return generation_; }
  int rank() const override { return 0; }
  comm::Ticket start(const comm::Operation& operation) override {
    count_call();
    started.push_back(operation.buffer);
    return comm::Ticket{started.size()};
  }
  void wait(comm::Ticket ticket) override {
    count_call();
    waited.push_back(ticket);
  }
  size_t wait_any(std::span<const comm::Ticket>) override { return 0; }
  void poll() override {}
  void interrupt(const comm::Broken&) override { calls_left = 0; }
  std::string transport(int) override { return "none"; }

  int calls_left = INT32_MAX;
  std::vector<comm::Buffer> started;
  std::vector<comm::Ticket> waited;

 private:
  void count_call() {
    if (calls_left == 0) throw comm::Broken(std::nullopt, "lost a rank");
    --calls_left;
  }

  comm::Generation generation_;
};

class FailingDevice final : public HostDevice {
 public:
  cuda::Memory allocate(size_t bytes) override {
    if (std::exchange(fail_allocation, false)) throw Error("out of memory");
    allocated.push_back(bytes);
    return HostDevice::allocate(bytes);
  }
  void copy(void* to, const void* from, size_t bytes, void* stream) override {
    if (std::exchange(fail_copy, false)) throw Error("cannot copy");
    HostDevice::copy(to, from, bytes, stream);
  }

  bool fail_allocation = false;
  bool fail_copy = false;
  std::vector<size_t> allocated;
};

comm::Buffer floats_on_device(std::vector<float>& values) {
  return {values.data(), values.size(), comm::DataType::float32, comm::Memory::device};
}

std::vector<std::unique_ptr<comm::Backend>> only(std::unique_ptr<comm::Backend> backend) {
  std::vector<std::unique_ptr<comm::Backend>> backends;
  backends.push_back(std::move(backend));
  return backends;
}

}  // namespace

TEST_CASE("a fusion stays inside its tensors, whichever call finds the generation broken") {
  // From 256 values a tensor travels by itself. Each is followed by values that are not its own.
  const std::vector<size_t> counts{300, 10, 256, 20, 30, 400, 500, 5};
  constexpr size_t room = 1024;
  std::vector<float> before(counts.size() * room, -1);
  for (size_t i = 0; i < counts.size(); ++i) std::fill_n(&before[i * room], counts[i], i);
  const auto add = [&](comm::Fusion& fusion, std::vector<float>& memory, size_t i) {
    fusion.add(comm::Buffer::of(std::span(&memory[i * room], counts[i])));
  };

  Fragile broken(1, 2);
  broken.calls_left = GENERATE(range(0, 14));
  comm::Fusion fusion({.bucket_bytes = 4096});
  std::vector<float> memory = before;
  fusion.begin(broken);
  bool failed = false;
  for (size_t i = 0; i < counts.size(); ++i) {
    try {
      add(fusion, memory, i);
      CHECK_FALSE(failed);
    } catch (const comm::Broken&) {
      failed = true;
    }
  }
  CHECK_THROWS_AS(fusion.finish(), comm::Broken);
  CHECK((memory == before));

  Fragile next(2, 2);
  fusion.begin(next);
  for (size_t i = 0; i < counts.size(); ++i) add(fusion, memory, i);
  fusion.finish();
  CHECK(next.started.size() == 7);
  CHECK(next.waited.size() == 7);
  CHECK((memory == before));
}

TEST_CASE("a fusion that begins again reuses no bucket that is still travelling") {
  Fragile communicator(1, 2);
  comm::Fusion fusion({.bucket_bytes = 4096});
  std::vector<float> first(10, 1);
  std::vector<float> second(10, 2);
  fusion.begin(communicator);
  fusion.add(comm::Buffer::of(std::span(first)));
  fusion.flush();
  SECTION("it waits") {
    fusion.begin(communicator);
    CHECK(communicator.waited == std::vector{comm::Ticket{1}});
  }
  SECTION("or in a broken generation, it stays broken") {
    communicator.calls_left = 0;
    fusion.begin(communicator);
    CHECK_THROWS_AS(fusion.add(comm::Buffer::of(std::span(second))), comm::Broken);
    CHECK(*static_cast<float*>(communicator.started[0].data) == 1);
  }
}

TEST_CASE("a fusion that could not make a bucket gives no sum without that tensor") {
  Fragile communicator(1, 2);
  FailingDevice device;
  comm::Fusion fusion({.bucket_bytes = 4096, .device = &device});
  std::vector<float> values(10, 1);
  fusion.begin(communicator);
  device.fail_allocation = true;
  CHECK_THROWS_WITH(fusion.add(floats_on_device(values)), "out of memory");
  CHECK_THROWS_WITH(fusion.add(floats_on_device(values)), "out of memory");
  CHECK_THROWS_WITH(fusion.finish(), "out of memory");
  fusion.begin(communicator);
  fusion.add(floats_on_device(values));
  fusion.finish();
  CHECK(communicator.started.size() == 1);
}

TEST_CASE("a tree sum takes exactly its leaves") {
  Fragile communicator(1, 1);
  comm::TreeSum tree(2, 10);
  tree.begin(communicator);
  tree.push();
  CHECK_THROWS_WITH(tree.finish(), Contains("before its last leaf"));
  tree.push();
  CHECK_THROWS_WITH(tree.push(), Contains("too many leaves"));
  CHECK(tree.finish().count == 10);
}

TEST_CASE("a tree sum that could not grow its room does not take the old room for the new") {
  FailingDevice device;
  comm::TreeSum tree(7, 1200, &device);
  const auto fill = [&](comm::Communicator& communicator) {
    for (size_t left = tree.begin(communicator).count; left > 0; --left) tree.push();
  };
  Fragile four(1, 4);
  Fragile three(2, 3);
  fill(four);
  tree.finish();
  fill(three);
  device.fail_allocation = true;
  CHECK_THROWS_WITH(tree.finish(), "out of memory");
  // The others hold leaves 3 and 4, and 5 and 6, no two of which are siblings.
  fill(three);
  tree.finish();
  CHECK(device.allocated.back() == sizeof(float) * 4 * 400);
}

TEST_CASE("a staged operation whose result could not be copied back is not taken for finished") {
  FailingDevice device;
  const auto backends = only(comm::with_staging(comm::make_ucx_backend({}), device));
  const auto results = on_threads(backends, [&](Rank& self) -> std::string {
    std::vector<float> values(10, 1);
    const auto ticket =
        self->start({.verb = comm::Verb::allreduce, .buffer = floats_on_device(values)});
    values[0] = 0;
    device.fail_copy = true;
    try {
      self->wait(ticket);
      return "no error";
    } catch (const Error&) {
      self->wait(ticket);
      return values[0] == 1 ? "copied" : "not copied";
    }
  });
  CHECK(results[0] == "copied");
}

TEST_CASE("a ticket that was never given is refused") {
  struct Idle final : comm::Library {
    std::string name() const override { return "idle"; }
    void issue(std::span<const comm::Operation>) override {}
    bool finished() override { return true; }
    void abort() override {}
  };
  const auto wait_for_the_next = [](Rank& self) {
    self->run({.verb = comm::Verb::barrier});
    self->wait(comm::Ticket{2});
    return "finished";
  };
  const std::string refusal = "no operation has this ticket";
  CHECK(on_threads(only(comm::make_ucx_backend({})), wait_for_the_next)[0] == refusal);
  Rank library = comm::make_communicator(std::make_unique<Idle>(), {1, {{1, "only", ""}}}, 0);
  CHECK_THROWS_WITH(wait_for_the_next(library), refusal);
}

}  // namespace sgang::test
