#pragma once

#include "launcher/process/process.h"

namespace sgang::slurm {

// The value of srun's --mpi for an MPI program, or empty to leave it to Slurm. Under the wrong one
// MPICH starts every task as a world of its own, with no error.
std::string mpi_for(const std::vector<std::string>& command,
                    const process::Environment& environment, const fs::path& directory);
std::string mpi_for_open_mpi(const process::Environment& environment);

}  // namespace sgang::slurm
