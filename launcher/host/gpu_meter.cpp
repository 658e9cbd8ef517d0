#include "launcher/host/gpu_meter.h"

#include <dlfcn.h>

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/text.h"

namespace sgang::host {
namespace {

constexpr Duration measuring_interval = 10s;

// The little of NVML that is used, so that building needs no header of it. Each call gives 0 for
// success.
class Nvml {
 public:
  bool start() const { return call("nvmlInit_v2"); }

  std::optional<protocol::GpuUse> measure(const std::string& device) const {
    void* handle = nullptr;
    const auto index = to_number<unsigned>(device);
    std::array<char, 96> uuid{};
    constexpr unsigned room = 95;
    if (!(index ? call("nvmlDeviceGetHandleByIndex_v2", *index, &handle)
                : call("nvmlDeviceGetHandleByUUID", device.c_str(), &handle)) ||
        !call("nvmlDeviceGetUUID", handle, uuid.data(), room)) {
      return std::nullopt;
    }
    std::array<char, 96> name{};
    std::array<unsigned, 2> busy{};    // the processors, the memory
    std::array<uint64_t, 3> memory{};  // total, free, used
    call("nvmlDeviceGetName", handle, name.data(), room);
    call("nvmlDeviceGetMemoryInfo", handle, memory.data());
    // A MIG instance has no such figure.
    const bool known = call("nvmlDeviceGetUtilizationRates", handle, busy.data());
    return protocol::GpuUse{uuid.data(), name.data(),
                            known ? std::optional<int>(busy[0]) : std::nullopt, memory[2],
                            memory[0]};
  }

 private:
  template <typename... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* const function = library_ != nullptr ? ::dlsym(library_, name) : nullptr;
    return function != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  void* library_ = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
};

}  // namespace

struct GpuMeter::Shared {
  std::mutex mutex;  // guards all below
  std::condition_variable closed;
  bool closing = false;
  std::vector<protocol::GpuUse> latest;
};

GpuMeter::GpuMeter(const std::string& devices) : shared_(std::make_shared<Shared>()) {
  if (devices.empty()) return;
  std::thread([devices, shared = shared_] {
    const Nvml nvml;
    if (!nvml.start()) return;
    // Sooner at first, when people look to see that the job has taken to its GPUs.
    for (Duration pause = 1s;; pause = std::min(2 * pause, measuring_interval)) {
      std::vector<protocol::GpuUse> uses;
      for (const std::string& device : split(devices, ',')) {
        if (auto use = nvml.measure(device)) uses.push_back(*std::move(use));
      }
      std::unique_lock lock(shared->mutex);
      shared->latest = std::move(uses);
      if (shared->closed.wait_for(lock, pause, [&] { return shared->closing; })) return;
    }
  }).detach();
}

GpuMeter::~GpuMeter() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closing = true;
  shared_->closed.notify_all();
}

std::vector<protocol::GpuUse> GpuMeter::take() {
  const std::scoped_lock lock(shared_->mutex);
  return std::exchange(shared_->latest, {});
}

}  // namespace sgang::host
