#include "comm/core/named.h"

#include <latch>
#include <numeric>
#include <random>

#include "../../comm/host_device.h"
#include "../../comm/threads.h"
#include "../support/support.h"
#include "comm/core/staging.h"
#include "comm/nccl/backend.h"
#include "comm/ucx/backend.h"
#include "comm/ucx/control.h"

namespace sgang::test {
namespace {

using comm::Collective;
using comm::NamedCommunicator;

std::unique_ptr<comm::Backend> add_names(std::unique_ptr<comm::Backend> backend,
                                         const std::string& host, cuda::Device* device) {
  const comm::NamedOptions options{comm::ucx_control_channels(host), device};
  return comm::wrap_backend(std::move(backend), [options](auto inner) {
    return std::make_unique<NamedCommunicator>(std::move(inner), options);
  });
}

// `hosts` has a letter for each rank. Those with the same share memory.
std::vector<std::unique_ptr<comm::Backend>> named_backends(std::string_view hosts,
                                                           cuda::Device* device = nullptr) {
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (const char letter : hosts) {
    const std::string host(1, letter);
    auto backend = comm::make_ucx_backend({.background_progress = letter == 'b', .host = host});
    if (device != nullptr) backend = comm::with_staging(std::move(backend), *device);
    backends.push_back(add_names(std::move(backend), host, device));
  }
  return backends;
}

NamedCommunicator& named(const Rank& rank) { return dynamic_cast<NamedCommunicator&>(*rank); }

void complete(const Rank& rank, const NamedCommunicator::Handle& operation) {
  if (!named(rank).await(*operation, 60s)) throw Error("{} hangs", operation->request.key.name);
  if (operation->error) std::rethrow_exception(operation->error);
}

void named_barrier(const Rank& rank) { complete(rank, named(rank).submit({}, {})); }

// An operation on values that tell which rank they came from, and where they lay.
struct DrawnOperation {
  comm::NamedRequest request;
  std::vector<int> members;
  std::vector<float> values;
  NamedCommunicator::Handle handle;

  static float value(int rank, size_t index) { return static_cast<float>(rank * 100 + index % 97); }

  DrawnOperation(std::mt19937& chance, int number, int size, comm::Memory memory) {
    constexpr std::array kinds{Collective::allreduce, Collective::allreduce, Collective::allgather,
                               Collective::broadcast, Collective::reduce_scatter};
    constexpr std::array<uint64_t, 5> counts{0, 1, 5, 3000, 70'001};
    members = comm::RequestKey{}.members(size);
    if (chance() % 2 == 0) {
      std::ranges::shuffle(members, chance);
      members.resize(1 + chance() % size);
    }
    // Long enough for a message to take several fragments.
    request.key = {members, std::string(300, 'x') + std::to_string(number)};
    request.collective = kinds[chance() % kinds.size()];
    if (request.collective == Collective::broadcast)
      request.root = members[chance() % members.size()];
    request.tensors = {
        {comm::DataType::float32, memory, "float", {counts[chance() % counts.size()]}}};
  }

  void start(const Rank& rank) {
    for (size_t i = 0; i < request.tensors[0].count(); ++i)
      values.push_back(value(rank->rank(), i));
    handle = named(rank).submit(request, {values.data()});
  }

  bool is_right(int rank) const {
    const size_t place = std::ranges::find(members, rank) - members.begin();
    const Share checked = request.collective == Collective::reduce_scatter
                              ? share_of(values.size(), members.size(), place)
                              : Share{0, values.size()};
    for (size_t i = checked.first; i < checked.first + checked.count; ++i) {
      float sum = 0;
      for (size_t from = 0; from < members.size(); ++from) {
        sum += value(members[from], i);
        if (request.collective != Collective::allgather) continue;
        const auto* const gathered = static_cast<const float*>(handle->results[0].data);
        if (gathered[from * values.size() + i] != value(members[from], i)) return false;
      }
      const float right = request.collective == Collective::broadcast   ? value(request.root, i)
                          : request.collective == Collective::allgather ? value(rank, i)
                                                                        : sum;
      if (values[i] != right) return false;
    }
    return true;
  }
};

void play_named_round(const Rank& self, unsigned seed, comm::Memory memory) {
  std::mt19937 chance(seed);
  std::vector<DrawnOperation> own;
  for (int number = 0; number < 40; ++number) {
    DrawnOperation drawn(chance, number, self->size(), memory);
    if (std::ranges::count(drawn.members, self->rank()) > 0) own.push_back(std::move(drawn));
  }
  chance.seed(seed * 16 + self->rank());
  std::ranges::shuffle(own, chance);
  for (DrawnOperation& operation : own) operation.start(self);
  // The work falls to the background thread, to a second waiter, or to an ordered call.
  if (const unsigned way = chance() % 3; way == 0) {
    while (!named(self).await(*own.back().handle, 0s)) std::this_thread::sleep_for(1ms);
  } else if (way == 1) {
    auto other = std::async(std::launch::async, complete, std::cref(self), own.front().handle);
    complete(self, own.back().handle);
    other.get();
  }
  std::array<int32_t, 1> count{1};
  self->run({comm::Verb::allreduce, comm::Buffer::of(std::span(count))});
  if (count[0] != self->size()) throw Error("an ordered allreduce gave {}", count[0]);
  for (const DrawnOperation& operation : own) {
    complete(self, operation.handle);
    if (!operation.is_right(self->rank())) throw Error("seed {} gives a wrong result", seed);
  }
}

}  // namespace

TEST_CASE("named operations in any order give the right values, between ordered ones") {
  const auto [hosts, on_device] = GENERATE(table<std::string, bool>(
      {{"a", false}, {"aa", false}, {"ab", true}, {"aaa", true}, {"abab", false}}));
  CAPTURE(hosts, on_device);
  HostDevice device;
  const auto memory = on_device ? comm::Memory::device : comm::Memory::host;
  const auto results =
      on_threads(named_backends(hosts, on_device ? &device : nullptr), [&](Rank& self) {
        named_barrier(self);
        for (unsigned seed = 1; seed <= 4; ++seed) play_named_round(self, seed, memory);
        return "right";
      });
  CHECK(results == std::vector<std::string>(hosts.size(), "right"));
}

TEST_CASE("named operations run on NCCL, whose calls end only in their order") {
  HostDevice device;
  std::vector<std::unique_ptr<comm::Backend>> backends(3);
  try {
    for (auto& backend : backends)
      backend = add_names(comm::make_nccl_backend(device), "", &device);
  } catch (const Error& error) {
    WARN("skipped: " << error.what());
    return;
  }
  const auto results = on_threads(backends, [](Rank& self) {
    named_barrier(self);
    play_named_round(self, 5, comm::Memory::device);
    play_named_round(self, 6, comm::Memory::host);
    self.reset();
    return "right";
  });
  CHECK(results == std::vector<std::string>(3, "right"));
}

TEST_CASE("a rank that has joined stands in with zeros on a device") {
  HostDevice device;
  const auto results = on_threads(named_backends("ab", &device), [&](Rank& self) {
    std::array<float, 1> values{6};
    if (self->rank() == 1) {
      const comm::NamedRequest mean{
          .collective = Collective::allreduce,
          .combine = comm::Combine::average,
          .tensors = {{comm::DataType::float32, comm::Memory::device, "float", {1}}}};
      complete(self, named(self).submit(mean, {values.data()}));
    }
    const auto join = named(self).submit({.collective = Collective::join}, {});
    complete(self, join);
    return fmt::format("{} {}", values[0], join->match.last_to_join);
  });
  CHECK(results == std::vector<std::string>{"6 1", "3 1"});
}

TEST_CASE("a rank that leaves or is interrupted ends the others' named operations") {
  const std::string hosts = GENERATE("aaa", "abc");
  const int lost = GENERATE(0, 2);
  const bool leaves = GENERATE(true, false);
  CAPTURE(hosts, lost, leaves);
  std::latch connected(3);
  const auto results = on_threads(named_backends(hosts), [&](Rank& self) -> std::string {
    named_barrier(self);
    connected.arrive_and_wait();
    const auto own = named(self).submit({.key = {.name = std::to_string(self->rank())}}, {});
    if (self->rank() == lost && leaves) {
      self.reset();
      return own->finished && own->error ? "broken" : "unfinished";
    }
    if (self->rank() == lost) self->interrupt(comm::Broken(std::nullopt, "told to"));
    try {
      complete(self, own);
    } catch (const comm::Broken&) {
      return "broken";
    }
    return "finished";
  });
  CHECK(results == std::vector<std::string>(3, "broken"));
}

}  // namespace sgang::test
