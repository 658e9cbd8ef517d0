#include "comm/nccl/backend.h"

namespace sgang::comm {

std::unique_ptr<Backend> make_nccl_backend(cuda::Device& /*device*/, size_t /*piece_bytes*/) {
  throw InputError("sgang was built without NCCL's header");
}

}  // namespace sgang::comm
