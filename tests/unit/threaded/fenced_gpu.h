#pragma once

#include <sys/mman.h>

#include <mutex>

#include "../../comm/host_device.h"
#include "../../gpu/mixed_reference.h"
#include "engine/onednn/compute.h"

namespace sgang::test {

// Stands in for a GPU, with memory that the host faults on but inside one of these calls.
class FencedGpu final : public cuda::Compute, public HostDevice, MixedReference {
 public:
  FencedGpu() = default;
  FencedGpu(const FencedGpu&) = delete;
  FencedGpu& operator=(const FencedGpu&) = delete;
  ~FencedGpu() override { ::munmap(arena_, capacity); }

  cuda::Device* device() override { return this; }
  cuda::Memory allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    char* const memory = arena_ + std::exchange(used_, used_ + (bytes / 64 + 1) * 64);
    if (used_ > capacity) throw std::bad_alloc();
    return {memory, [](void*) {}};
  }
  cuda::Memory allocate_pinned(size_t bytes) override { return HostDevice::allocate(bytes); }

  void copy(void* to, const void* from, size_t bytes) override { copy(to, from, bytes, nullptr); }
  void copy(void* to, const void* from, size_t bytes, void* /*stream*/) override {
    unfenced([&] { host_->copy(to, from, bytes); });
  }
  void convert(void* to, comm::DataType to_type, const void* from, comm::DataType from_type,
               size_t count, double scale, void* stream) override {
    unfenced([&] { HostDevice::convert(to, to_type, from, from_type, count, scale, stream); });
  }
  void reduce(void* into, const void* from, size_t count, comm::DataType type,
              comm::Reduction reduction, void* stream) override {
    unfenced([&] { HostDevice::reduce(into, from, count, type, reduction, stream); });
  }
  void run(const cuda::Kernel& kernel) override {
    unfenced([&] { host_->run(kernel); });
  }
  void multiply(const cuda::Product& product) override {
    unfenced([&] { host_->multiply(product); });
  }
  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& /*shape*/) override {
    throw cuda::Error("the stand-in has no convolutions");
  }

  cuda::MixedCompute* mixed() override { return this; }
  void run(const cuda::MixedKernel& kernel, cuda::DataType type) override {
    unfenced([&] { MixedReference::run(kernel, type); });
  }
  void multiply(const cuda::TypedProduct& product) override {
    unfenced([&] { MixedReference::multiply(product); });
  }
  void attend(const cuda::FusedAttention& attention) override {
    unfenced([&] { MixedReference::attend(attention); });
  }
  void attend_backward(const cuda::FusedAttention& attention, const void* dcontext,
                       void* dprojections) override {
    unfenced([&] { MixedReference::attend_backward(attention, dcontext, dprojections); });
  }

 private:
  static constexpr size_t capacity = 64 << 20;

  void unfenced(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    ::mprotect(arena_, used_, PROT_READ | PROT_WRITE);
    work();
    ::mprotect(arena_, used_, PROT_NONE);
  }

  std::unique_ptr<cuda::Compute> host_ = engine::make_host_compute();
  std::mutex mutex_;
  char* const arena_ =
      static_cast<char*>(::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  size_t used_ = 0;
};

}  // namespace sgang::test
