#pragma once

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm {

// NCCL 2.14 or later, loaded now, for one rank on one GPU. Host memory goes by way of the device.
std::unique_ptr<Backend> make_nccl_backend(cuda::Device& device);

}  // namespace sgang::comm
