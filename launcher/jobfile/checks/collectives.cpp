#include "launcher/jobfile/checks/collectives.h"

#include <algorithm>

namespace sgang::spec {
namespace {

// A command may also get its GPUs through Slurm's own options.
bool may_have_gpus(const JobSpec& job, const Role& role) {
  const auto gives_gpus = [](const SlurmOption& option) {
    return option.name.find("gpu") != std::string::npos || option.name.starts_with("gres") ||
           option.name.starts_with("tres") || option.name == "exclusive";
  };
  return role.gpus.count > 0 || (!job.train && (std::ranges::any_of(job.slurm, gives_gpus) ||
                                                std::ranges::any_of(role.slurm, gives_gpus)));
}

}  // namespace

void check_collectives(const JobFile& file) {
  const JobSpec& job = file.job;
  const auto refuse = [&](const std::string& why) {
    file.where("collectives").refuse("collectives: {} {}", job.collectives, why);
  };
  if (job.collectives != engine::Collectives::nccl && !job.on_mpi()) return;
  if (job.servers() > 0) refuse("cannot serve train.strategy: ps; use ucx");
  for (const Role& role : job.roles) {
    if (!job.on_mpi() && !may_have_gpus(job, role))
      refuse(fmt::format("needs GPUs, and the role {} has none", role.name));
  }
  if (!job.on_mpi()) return;
  if (job.elastic()) refuse("lets no rank join or leave, so replicas cannot be a range");
  if (job.per_node || job.once) refuse("needs launch: per-rank, since srun starts MPI's ranks");
  if (job.train && !job.image_of(job.roles.front()).empty())
    refuse("needs the site's Open MPI, which train cannot load in an image");
  if (const SlurmOption* const mpi = find_option(job.srun, "mpi"); mpi && mpi->value == "none")
    refuse("needs PMIx or PMI-2 from srun, and srun.mpi is none");
}

}  // namespace sgang::spec
