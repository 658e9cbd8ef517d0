#pragma once

#include "comm/bootstrap/membership.h"
#include "cuda/api/device.h"

namespace sgang::engine {

// The one that the job has chosen. By default, NCCL for a rank with a GPU, unless `all_have_one` is
// false, and otherwise UCX. It follows SGANG_STALL_WARNING and SGANG_TIMELINE. `spare_thread` lets
// UCX work in the background. MPI changes how `self` meets the others, and what it can survive.
std::unique_ptr<comm::Backend> make_backend(comm::Identity& self, cuda::Device* gpu,
                                            bool all_have_one, bool spare_thread);

// For a library in another program: gives back every signal that UCX took on being loaded.
void leave_signals_to_program();

}  // namespace sgang::engine
