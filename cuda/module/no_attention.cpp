// In place of attention.cpp, where the headers of cuDNN's front end are missing.

#include "cuda/module/libraries.h"

namespace sgang::cuda {

std::unique_ptr<Attender> make_attender(Compute& /*compute*/,
                                        const Owned<cudnnHandle_t>& /*handle*/) {
  return nullptr;
}

}  // namespace sgang::cuda
