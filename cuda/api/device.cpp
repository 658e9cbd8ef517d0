#include "cuda/api/device.h"

#include <dlfcn.h>

#include "cuda/api/compute.h"
#include "cuda/api/platform.h"

namespace sgang::cuda {
namespace {

template <typename Function>
Function* from_module(const std::string& module, const char* name) {
  // Never closed: what it returns has its code there.
  void* const handle = ::dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const function = handle != nullptr ? ::dlsym(handle, name) : nullptr;
  if (function == nullptr) {
    throw Error(std::string("sgang was built without CUDA, or a library of CUDA's is missing: ") +
                ::dlerror());
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

int count_devices(const std::string& module) {
  return from_module<decltype(sgang_cuda_count)>(module, "sgang_cuda_count")();
}

std::unique_ptr<Device> open_device(const std::string& module, int index) {
  return std::unique_ptr<Device>(
      from_module<decltype(sgang_cuda_open)>(module, "sgang_cuda_open")(index));
}

std::unique_ptr<Compute> open_compute(const std::string& module, Device& device) {
  return std::unique_ptr<Compute>(
      from_module<decltype(sgang_cuda_compute)>(module, "sgang_cuda_compute")(&device));
}

std::string describe_platform(const std::string& module) {
  std::string text;
  from_module<void(std::string*)>(module, "sgang_cuda_platform")(&text);
  return text;
}

}  // namespace sgang::cuda
