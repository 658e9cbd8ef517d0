#pragma once

#include "comm/core/communicator.h"

namespace sgang::comm {

// Open MPI's collectives, on host memory, for networks that UCX does not know. The library is
// loaded now, and finalized when the process exits well. MPI ends every rank when one dies.
std::unique_ptr<Backend> make_mpi_backend();

// All ranks of MPI_COMM_WORLD, with ids from 1, and this process's id. After make_mpi_backend().
std::pair<Generation, MemberId> mpi_world();

}  // namespace sgang::comm
