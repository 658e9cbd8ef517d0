#include "engine/network/backend.h"

#include "base/file.h"
#include "base/text.h"
#include "comm/core/staging.h"
#include "comm/core/timeline.h"
#include "comm/mpi/backend.h"
#include "comm/nccl/backend.h"
#include "comm/ucx/backend.h"
#include "comm/ucx/signals.h"
#include "engine/config/config.h"

namespace sgang::engine {
namespace {

std::unique_ptr<comm::Backend> on_ucx(bool spare_thread) {
  comm::UcxOptions options{.background_progress = spare_thread};
  if (const auto text = get_env("SGANG_STALL_WARNING")) {
    const auto seconds =
        to_number<uint32_t>(text->substr(0, text->size() - (text->ends_with('s') ? 1 : 0)));
    if (!seconds || *seconds == 0)
      throw InputError("SGANG_STALL_WARNING must be seconds above zero, such as 30s, not {}",
                       quote(*text));
    options.stall_warning = std::chrono::seconds(*seconds);
  }
  return comm::make_ucx_backend(options);
}

std::unique_ptr<comm::Backend> on_mpi(comm::Identity& self) {
  const bool has_peers = get_env("SGANG_WORLD_SIZE").value_or("1") != "1";
  // Open MPI would abort.
  if (has_peers && !get_env("PMIX_RANK") && !get_env("PMI_RANK")) {
    throw InputError(
        "the job has collectives: mpi, and srun has given its ranks neither PMIx nor PMI-2; see "
        "`srun --mpi=list`");
  }
  auto backend = comm::make_mpi_backend();
  auto world = comm::mpi_world();
  if (has_peers && world.first.members.size() == 1) {
    throw InputError(
        "the job has collectives: mpi, and Open MPI has made a world of each rank; it needs srun's "
        "PMIx, or before release 5, to be built with srun's PMI-2");
  }
  self.recovery = protocol::Recovery::restart;
  if (std::exchange(self.pmix_generation, 0) != 0 || self.rendezvous) {
    self.rendezvous.reset();
    std::tie(self.first_generation, self.id) = std::move(world);
  }
  return backend;
}

std::unique_ptr<comm::Backend> make_transport(comm::Identity& self, cuda::Device* gpu,
                                              bool all_have_one, bool spare_thread) {
  const auto chosen = parse_enum<Collectives>(get_env(collectives_variable).value_or("auto"));
  const bool can_use_nccl = gpu != nullptr && all_have_one;
  if (chosen == Collectives::nccl && !can_use_nccl)
    throw InputError("the job has collectives: nccl, and {} is not on a GPU", self.name);
  if (chosen == Collectives::nccl || (chosen == Collectives::automatic && can_use_nccl))
    return comm::make_nccl_backend(*gpu);
  auto backend = chosen == Collectives::mpi ? on_mpi(self) : on_ucx(spare_thread);
  return gpu != nullptr ? comm::with_staging(std::move(backend), *gpu) : std::move(backend);
}

std::unique_ptr<comm::Backend> with_any_timeline(std::unique_ptr<comm::Backend> backend,
                                                 const comm::Identity& self) {
  const auto directory = get_env("SGANG_TIMELINE");
  if (!directory) {
    // Horovod's names one file, which rank 0 writes. DYNAMIC leaves it to start_timeline().
    const auto file = get_env("HOROVOD_TIMELINE");
    if (!file || file == "DYNAMIC" || self.id != 1) return backend;
    return comm::with_timeline(std::move(backend), *file);
  }
  std::error_code error;
  fs::create_directories(*directory, error);
  if (error) throw InputError("SGANG_TIMELINE: cannot create {}: {}", *directory, error.message());
  return comm::with_timeline(std::move(backend),
                             fmt::format("{}/{}.{}.json", *directory, self.name, unix_ms()));
}

}  // namespace

std::unique_ptr<comm::Backend> make_backend(comm::Identity& self, cuda::Device* gpu,
                                            bool all_have_one, bool spare_thread) {
  comm::ucx::release_hangup();
  return with_any_timeline(make_transport(self, gpu, all_have_one, spare_thread), self);
}

void leave_signals_to_program() {
  comm::ucx::release_hangup();
  comm::ucx::release_crash_signals();
}

}  // namespace sgang::engine
