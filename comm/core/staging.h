#pragma once

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::comm {

// Lets a back end that reduces on the host take device memory, by way of pinned copies.
std::unique_ptr<Backend> with_staging(std::unique_ptr<Backend> backend, cuda::Device& device);

}  // namespace sgang::comm
