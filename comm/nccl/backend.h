#pragma once

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm {

// NCCL 2.14 or later, loaded now, for one rank on one GPU. Host memory goes by way of the device,
// in pieces, whose size all ranks must agree on.
std::unique_ptr<Backend> make_nccl_backend(cuda::Device& device, size_t piece_bytes = 128 << 20);

}  // namespace sgang::comm
