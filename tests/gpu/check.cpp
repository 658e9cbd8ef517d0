// Checks each kernel and each model's step against the host's arithmetic, times the steps, and
// checks NCCL with a rank on each GPU, and three at least. With --stand-in it checks itself,
// against the host and whatever is loaded as NCCL. --time only times the host's steps.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <functional>
#include <iostream>
#include <random>
#include <thread>

#include "../comm/host_device.h"
#include "../comm/suite.h"
#include "comm/nccl/backend.h"
#include "engine/cpu/threads.h"
#include "engine/onednn/compute.h"
#include "training.h"

namespace sgang::test {
namespace {

using comm::DataType;

// More than one pass of the grid, and no multiple of a block.
constexpr size_t count = 2'500'003;
constexpr int types = static_cast<int>(DataType::float64) + 1;

std::string module(const char* name) {
  return std::filesystem::canonical("/proc/self/exe").parent_path() / "../../lib/sgang" / name;
}

std::vector<char> random_values(DataType type, unsigned seed) {
  std::mt19937_64 random(seed);
  std::vector<char> bytes(count * comm::size_of(type));
  cuda::with_type(type, [&]<typename T>(T) {
    for (size_t i = 0; i < count; ++i) {
      const uint64_t bits = random();
      // Reals run from near the largest float16 to what it rounds to zero.
      const double real =
          std::ldexp(static_cast<int32_t>(bits), static_cast<int>((bits >> 32) % 44) - 59);
      const T value = std::is_integral_v<T> ? static_cast<T>(bits) : cuda::narrow<T>(real);
      std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
    }
  });
  return bytes;
}

// Runs a kernel on copies of the two, and the same on the host, which must give the same bits.
void compare(cuda::Device& device, std::vector<char> into, const std::vector<char>& from,
             const std::string& what,
             const std::function<void(cuda::Device&, void*, const void*, void*)>& work) {
  const cuda::Stream stream = device.make_stream();
  const cuda::Memory a = device.allocate(into.size());
  const cuda::Memory b = device.allocate(from.size());
  const cuda::Memory result = device.allocate_pinned(into.size());
  device.copy(a.get(), into.data(), into.size(), stream.get());
  device.copy(b.get(), from.data(), from.size(), stream.get());
  work(device, a.get(), b.get(), stream.get());
  // Read on another stream, which checks the events as well.
  const cuda::Event done = device.make_event();
  device.record(done, stream.get());
  device.hold(nullptr, done);
  device.copy(result.get(), a.get(), into.size(), nullptr);
  device.synchronize(nullptr);

  HostDevice host;
  work(host, into.data(), from.data(), nullptr);
  if (!device.reached(done) || std::memcmp(result.get(), into.data(), into.size()) != 0) {
    throw Error("{} differs from the host's", what);
  }
}

void check_kernels(cuda::Device& device) {
  std::vector<std::vector<char>> values;
  for (int type = 0; type < types; ++type)
    values.push_back(random_values(static_cast<DataType>(type), 1));
  for (int number = 0; number < types; ++number) {
    const auto type = static_cast<DataType>(number);
    const std::vector<char> others = random_values(type, 2);
    for (int how = 0; how < 3; ++how) {
      compare(device, values[number], others, fmt::format("reduction {} of type {}", how, number),
              [&](cuda::Device& on, void* into, const void* from, void* stream) {
                on.reduce(into, from, count, type, static_cast<comm::Reduction>(how), stream);
              });
    }
    compare(device, values[number], others, fmt::format("the checksum of type {}", number),
            [&](cuda::Device& on, void* into, const void* from, void* stream) {
              on.checksum(static_cast<uint64_t*>(into), static_cast<const char*>(from) + number,
                          others.size() - number, stream);
            });
    for (int to = static_cast<int>(DataType::float16); to < types && cuda::is_real(type); ++to) {
      compare(device, values[to], others,
              fmt::format("the conversion of type {} to {}", number, to),
              [&](cuda::Device& on, void* into, const void* from, void* stream) {
                on.convert(into, static_cast<DataType>(to), from, type, count, 0.3, stream);
              });
    }
  }
}

// In memory that the ranks share.
struct Board {
  std::atomic<int> gpus;
  std::atomic<int> ranks;
  std::atomic<int> arrivals;
  std::atomic<bool> failed;
  std::array<std::array<char, 128>, 3> ids;  // by generation
};

void check_nccl(cuda::Device& device, int rank, Board& board, bool real) {
  const int size = board.ranks;
  const auto backend = comm::make_nccl_backend(device);
  int meetings = 0;
  const auto meet = [&] {
    ++board.arrivals;
    for (++meetings; board.arrivals < meetings * size; std::this_thread::sleep_for(1ms)) {
      if (board.failed) throw Error("another rank has failed");
    }
  };
  for (size_t number = 0; number < board.ids.size(); ++number) {
    auto& id = board.ids[number];
    const auto endpoint = backend->open();
    if (rank == 0) endpoint->address().copy(id.data(), id.size());
    meet();
    comm::Generation generation{.number = number + 1, .nccl_id = {id.data(), id.size()}};
    for (int i = 0; i < size; ++i) generation.members.push_back({i + 1U, fmt::format("gpu-{}", i)});
    const auto communicator = endpoint->connect(generation, rank + 1);
    for (cuda::Device* memory : {&device, static_cast<cuda::Device*>(nullptr)}) {
      check_operations(*communicator, memory, 300'007);
      check_fusion(*communicator, memory);
    }
    if (number == 0 && real) check_over_2_gib(*communicator);
    if (number == 1) {
      // The last rank stays away, so that the others give up with a kernel running.
      if (rank + 1 == size) meet();
      if (rank + 1 == size) communicator->interrupt(comm::Broken(std::nullopt, "on purpose"));
      try {
        communicator->run({.verb = comm::Verb::barrier, .timeout = 1s});
        throw Error("a barrier ended without one of its ranks");
      } catch (const comm::Broken&) {
        if (rank + 1 != size) meet();
      }
    }
  }
}

int reporting(Board& board, const std::function<void()>& work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    std::cout << std::string("FAILED: ") + error.what() + '\n' << std::flush;
    board.failed = true;
    return exit_failure;
  }
}

std::unique_ptr<cuda::Device> open_gpu(int index, bool real) {
  if (!real) return std::make_unique<HostDevice>();
  return cuda::open_device(module("libsgang_cuda.so"), index);
}

int check_rank(int rank, Board& board, bool real) {
  // NCCL lets ranks share a GPU if they seem to be on different hosts.
  if (real && board.gpus < board.ranks) {
    ::setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  }
  return reporting(board,
                   [&] { check_nccl(*open_gpu(rank % board.gpus, real), rank, board, real); });
}

int check_gpu(int index, Board& board, bool real) {
  return reporting(board, [&] {
    const std::unique_ptr<cuda::Device> device = open_gpu(index, real);
    check_kernels(*device);
    std::cout << "ok: the kernels on " + device->name() + '\n' << std::flush;
    if (index != 0) return;
    const std::unique_ptr<cuda::Compute> compute =
        real ? cuda::open_compute(module("libsgang_cuda_compute.so"), *device)
             : engine::make_host_compute();
    check_training(*compute);
    std::cout << "ok: each layer's kernels, and whole steps of mlp, cnn and bert\n"
              << (real ? time_training(*compute) : "") << std::flush;
  });
}

// Ranks that were threads could block each other inside CUDA. This process never starts it, so
// that it may fork.
void in_processes(int ranks, Board& board, const std::function<int(int)>& work) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (::fork() != 0) continue;
    ::alarm(240);
    ::_exit(work(rank));
  }
  for (int status = 0; ::wait(&status) > 0;) {
    if (WIFSIGNALED(status))
      std::cout << "FAILED: a rank died of signal " << WTERMSIG(status) << '\n';
    if (status != 0) board.failed = true;
  }
}

}  // namespace
}  // namespace sgang::test

int main(int argc, char** argv) {
  using namespace sgang;
  auto& board = *new (::mmap(nullptr, sizeof(test::Board), PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS, -1, 0)) test::Board{};
  const std::string_view mode = argc > 1 ? argv[1] : "";
  if (mode == "--time") {
    engine::use_threads(1);
    return test::reporting(board,
                           [] { std::cout << test::time_training(*engine::make_host_compute()); });
  }
  if (mode == "--stand-in") {
    board.gpus = board.ranks = 2;
    test::check_gpu(0, board, false);
    const std::jthread other([&] { test::check_rank(1, board, false); });
    test::check_rank(0, board, false);
  } else {
    test::in_processes(1, board, [&](int) {
      return test::reporting(
          board, [&] { board.gpus = cuda::count_devices(test::module("libsgang_cuda.so")); });
    });
    if (board.gpus == 0) return exit_failure;
    test::in_processes(board.gpus, board,
                       [&](int index) { return test::check_gpu(index, board, true); });
    const bool kernels_failed = board.failed.exchange(false);
    board.ranks = std::max<int>(board.gpus, 3);
    test::in_processes(board.ranks, board,
                       [&](int rank) { return test::check_rank(rank, board, true); });
    if (kernels_failed && !board.failed) return exit_failure;
  }
  if (board.failed) return exit_failure;
  std::cout << "ok: NCCL on " << board.ranks << " ranks, before and after an abort\n";
}
