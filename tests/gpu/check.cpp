// Checks each kernel against the host's arithmetic, and NCCL with a rank on each GPU. With
// --stand-in it checks itself, against the host and whatever is loaded as NCCL.

#include <cmath>
#include <cstring>
#include <iostream>
#include <random>

#include "../comm/host_device.h"
#include "../comm/suite.h"
#include "../comm/threads.h"
#include "comm/nccl/backend.h"

namespace sgang::test {
namespace {

using comm::DataType;

// More than one pass of the grid, and no multiple of a block.
constexpr size_t count = 2'500'003;
constexpr int types = static_cast<int>(DataType::float64) + 1;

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
    for (int to = static_cast<int>(DataType::float16); to < types && cuda::is_real(type); ++to) {
      compare(device, values[to], others,
              fmt::format("the conversion of type {} to {}", number, to),
              [&](cuda::Device& on, void* into, const void* from, void* stream) {
                on.convert(into, static_cast<DataType>(to), from, type, count, 0.3, stream);
              });
    }
  }
}

void check_nccl(const std::vector<std::unique_ptr<cuda::Device>>& devices) {
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (const auto& device : devices) backends.push_back(comm::make_nccl_backend(*device));
  const auto require = [&](const std::string& wanted,
                           const std::function<std::string(Rank&)>& body) {
    for (const std::string& result : on_threads(backends, body)) {
      if (!result.starts_with(wanted)) throw Error("NCCL: {}", result);
    }
  };
  const auto suite = [&](Rank& self) {
    for (cuda::Device* device :
         {devices[self->rank()].get(), static_cast<cuda::Device*>(nullptr)}) {
      check_operations(*self, device, 300'007);
      check_fusion(*self, device);
    }
    return "right";
  };
  require("right", suite);
  // The last rank stays away, so that the others are aborted with a kernel running.
  require("on purpose", [](Rank& self) {
    self->run({.verb = comm::Verb::barrier});
    if (self->rank() + 1 < self->size()) self->start({.verb = comm::Verb::barrier});
    self->interrupt(comm::Broken(std::nullopt, "on purpose"));
    self->run({.verb = comm::Verb::barrier});
    return "not interrupted";
  });
  require("right", suite);
}

}  // namespace
}  // namespace sgang::test

int main(int argc, char** argv) {
  using namespace sgang;
  try {
    const bool stand_in = argc > 1 && std::string_view(argv[1]) == "--stand-in";
    std::vector<std::unique_ptr<cuda::Device>> devices(
        stand_in ? 2 : cuda::count_devices(SGANG_CUDA_MODULE));
    for (size_t i = 0; i < devices.size(); ++i) {
      devices[i] = stand_in ? std::make_unique<test::HostDevice>()
                            : cuda::open_device(SGANG_CUDA_MODULE, static_cast<int>(i));
      test::check_kernels(*devices[i]);
      std::cout << "ok: the kernels on " << devices[i]->name() << '\n' << std::flush;
    }
    test::check_nccl(devices);
    std::cout << "ok: NCCL on " << devices.size() << " of them, before and after an abort\n";
  } catch (const std::exception& error) {
    std::cout << "FAILED: " << error.what() << '\n';
    return exit_failure;
  }
}
