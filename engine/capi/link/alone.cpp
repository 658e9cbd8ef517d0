// For the library that the Python package falls back on where UCX or PMIx is not installed.

#include "base/text.h"
#include "engine/capi/group.h"

namespace sgang::capi {

Connection connect(Group& group) {
  if (group.config() || get_env("PMIX_RANK") || get_env("SGANG_WORLD_SIZE").value_or("1") != "1") {
    throw InputError(
        "this copy of sgang's library runs only alone, since UCX or PMIx is missing; install them, "
        "or set SGANG_LIBRARY to the cluster's libsgang.so");
  }
  return {};
}

void pass_on_stop() {}

}  // namespace sgang::capi
