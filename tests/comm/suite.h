#pragma once

// What every back end must do. Each rank of a communicator runs it.

#include "comm/core/communicator.h"
#include "cuda/api/device.h"

namespace sgang::test {

// With a device, the buffers are in its memory. These throw Error at the first wrong value.
void check_operations(comm::Communicator& communicator, cuda::Device* device, size_t largest);
void check_size(comm::Communicator& communicator, cuda::Device* device, comm::DataType type,
                size_t count, comm::Reduction how);
void check_fusion(comm::Communicator& communicator, cuda::Device* device);
// More elements than an int can count.
void check_over_2_gib(comm::Communicator& communicator);

// The last rank starts something else, in one of these ways. It ends the generation, and returns
// the Disagreement's text.
inline constexpr int ways_to_disagree = 6;
std::string provoke_disagreement(comm::Communicator& communicator, int way);

}  // namespace sgang::test
