#pragma once

#include "launcher/process/process.h"

namespace sgang::slurm {

// The value of srun's --mpi for an MPI program, or empty to leave it to Slurm. Under the wrong one
// MPICH starts every task as a world of its own, with no error.
std::string mpi_for(const std::vector<std::string>& command,
                    const process::Environment& environment, const fs::path& directory);
std::string mpi_for_open_mpi(const process::Environment& environment);

// Throws InputError if srun has no PMIx, and the command's MPI is an Open MPI that takes nothing
// else. Each of its tasks would be a world of its own, and succeed.
void require_way_to_start_mpi(const std::vector<std::string>& command,
                              const process::Environment& environment, const fs::path& directory);

}  // namespace sgang::slurm
