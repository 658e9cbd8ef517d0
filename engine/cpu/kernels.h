#pragma once

#include <span>

#include "cuda/api/compute.h"

namespace sgang::engine {

// The kernels on this machine's processors. Products and convolutions are left to a subclass.
class HostKernels : public cuda::Compute {
 public:
  cuda::Device* device() override { return nullptr; }
  cuda::Memory allocate(size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void run(const cuda::Kernel& kernel) override;
};

bool all_finite(std::span<const float> values);

}  // namespace sgang::engine
