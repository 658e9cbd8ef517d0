#include "cuda/api/transfers.h"

#include <map>

#include "../comm/host_device.h"
#include "../gpu/reference.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// Its default stream does nothing until it is waited for.
class LateGpu final : public Reference, public HostDevice {
 public:
  cuda::Device* device() override { return this; }
  cuda::Memory allocate_pinned(size_t bytes) override {
    ++stages;
    return HostDevice::allocate(bytes);
  }
  using HostKernels::copy;
  void copy(void* to, const void* from, size_t bytes, void* stream) override {
    if (stream != nullptr) return HostDevice::copy(to, from, bytes, stream);
    queue_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }
  void record(const cuda::Event& event, void* /*stream*/) override {
    places_[event.get()] = queue_.size();
  }
  bool reached(const cuda::Event& event) override { return places_.at(event.get()) <= done; }
  void hold(void* /*stream*/, const cuda::Event& event) override {
    while (!reached(event)) queue_[done++]();
  }

  size_t stages = 0;
  size_t done = 0;

 private:
  std::vector<std::function<void()>> queue_;
  std::map<void*, size_t> places_;
};

}  // namespace

TEST_CASE("uploads that a GPU has yet to make keep their values, and reuse their stages after") {
  LateGpu gpu;
  cuda::Transfers transfers(gpu);
  std::array<int, 3> there{};
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 3; ++i) {
      const int value = 10 * round + i + 1;
      transfers.upload(&there[i], &value, sizeof value);
      if (i == 1) transfers.mark();
    }
    std::array<int, 2> back{};
    transfers.download(back.data(), there.data(), sizeof back);
    CHECK(back == std::array{10 * round + 1, 10 * round + 2});
    // It has not waited for the upload after the mark.
    CHECK(gpu.done == 3U * round + 2);
  }
  CHECK(gpu.stages == 4);
}

}  // namespace sgang::test
