#include "comm/nccl/backend.h"

namespace sgang::comm {

std::unique_ptr<Backend> make_nccl_backend(cuda::Device& /*device*/) {
  throw InputError("sgang was built without NCCL's header");
}

}  // namespace sgang::comm
