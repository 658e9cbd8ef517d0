#pragma once

#include "comm/core/communicator.h"

namespace sgang::engine {

// Its communicators are NamedCommunicators, which report stalls as the environment asks.
std::unique_ptr<comm::Backend> with_names(std::unique_ptr<comm::Backend> backend,
                                          cuda::Device* gpu);

}  // namespace sgang::engine
