#pragma once

#include <cuda_runtime_api.h>

#include "cuda/api/device.h"

namespace sgang::cuda {

inline void check(cudaError_t status, const std::string& action) {
  if (status == cudaSuccess) return;
  // Or the next kernel's launch would be blamed for it.
  cudaGetLastError();
  throw Error("CUDA cannot " + action + ": " + cudaGetErrorString(status));
}

}  // namespace sgang::cuda
