#include <sched.h>

#include "base/file.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "engine/capi/group.h"
#include "engine/network/backend.h"
#include "engine/network/named.h"

namespace sgang::capi {
namespace {

int number_from(const char* variable) {
  return to_number<int>(get_env(variable).value_or("")).value_or(0);
}

bool has_spare_cpu(const Group& group) {
  if (group.config()) return group.config()->threads > 1;
  cpu_set_t allowed{};
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed) > 1 && get_env("OMP_NUM_THREADS") != "1";
}

std::string rendezvous_secret() {
  const auto path = get_env(protocol::variables::secret_file);
  if (!path) {
    throw InputError(
        "the ranks cannot meet without {}, which sgang sets; pass it on to the program",
        protocol::variables::secret_file);
  }
  return read_file(*path);
}

std::optional<comm::Identity> identity_from_agent(const Group& group) {
  // Another launcher has made several processes of the rank, and none of them speaks for it.
  if (variable_of_other_size(get_env("SGANG_WORLD_SIZE").value_or("1"))) return std::nullopt;
  try {
    return comm::Identity::from_agent();
  } catch (const Error& error) {
    // As on another node, or in a container of the user's own that hides the socket.
    if (!group.config()) return std::nullopt;
    throw InputError("{}; the program must be able to see that directory", error.what());
  }
}

// The program's handlers are its own. This runs just after UCX has been loaded.
[[gnu::constructor]] void on_load() { engine::leave_signals_to_program(); }

}  // namespace

Connection connect(Group& group) {
  comm::Identity self = identity_from_agent(group).value_or(comm::Identity::from_environment());
  self.recovery = protocol::Recovery::restart;
  const int size = number_from("SGANG_WORLD_SIZE");
  const int port = number_from("SGANG_MASTER_PORT");
  // Under `launch: per-node`, which sets PET_NNODES, sgang's variables describe the launcher.
  if (self.agent < 0 && size > 1 && port != 0 && !get_env("PET_NNODES")) {
    self.id = number_from("SGANG_RANK") + 1;
    self.pmix_generation = 0;
    self.rendezvous = {get_env("SGANG_MASTER_ADDR").value_or(""), port, static_cast<size_t>(size),
                       rendezvous_secret()};
  }
  if (self.agent < 0 && self.pmix_generation == 0 && !self.rendezvous) return {};
  cuda::Device* const gpu = group.gpu() >= 0 ? &group.device() : nullptr;
  auto backend = engine::make_backend(self, gpu, true, has_spare_cpu(group));
  return {comm::make_membership(engine::with_names(std::move(backend), gpu), self),
          self.agent >= 0};
}

void pass_on_stop() { comm::request_stop(); }

}  // namespace sgang::capi
