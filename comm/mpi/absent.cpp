#include "comm/mpi/backend.h"

namespace sgang::comm {

std::unique_ptr<Backend> make_mpi_backend() {
  throw InputError("sgang was built without Open MPI's headers");
}

std::pair<Generation, MemberId> mpi_world() { throw Error("there is no MPI back end"); }

}  // namespace sgang::comm
