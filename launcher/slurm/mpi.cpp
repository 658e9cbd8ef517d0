#include "launcher/slurm/mpi.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/job/expand.h"
#include "launcher/slurm/client.h"

namespace sgang::slurm {
namespace {

bool mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words,
                             [&](auto word) { return text.find(word) != std::string::npos; });
}

// Intel's MPI and MVAPICH descend from it, and speak the same PMI.
bool is_mpich(const std::vector<std::string>& command, const std::string& path,
              const fs::path& directory) {
  const auto launcher = spec::find_launcher(command);
  const std::vector<std::string>& target = launcher ? launcher->target : command;
  std::error_code ignored;
  std::string directories = path;
  auto program = process::find_program(target.empty() ? "" : target[0], path);
  if (program) program = directory / *program;
  if (program && fs::is_regular_file(*program, ignored) && ::access(program->c_str(), R_OK) == 0) {
    // The libraries that a program needs are named near its start.
    const std::string start = read_file(*program, size_t{1} << 20);
    if (mentions(start, {"libmpich.so", "libmpi.so.12"})) return true;
    if (mentions(start, {"libmpi.so.40"})) return false;
    // An interpreter loads the MPI of its own environment.
    if (mentions(target[0], {"/"})) directories = program->parent_path().native() + ":" + path;
  }
  const auto mpiexec = process::find_program("mpiexec", directories);
  return mpiexec && mentions(fs::canonical(*mpiexec, ignored).filename().native(), {"hydra"});
}

}  // namespace

std::string mpi_for_open_mpi(const process::Environment& environment) {
  if (environment.contains("SLURM_MPI_TYPE")) return "";
  return has_mpi("pmix") ? "pmix" : has_mpi("pmi2") ? "pmi2" : "";
}

std::string mpi_for(const std::vector<std::string>& command,
                    const process::Environment& environment, const fs::path& directory) {
  if (environment.contains("SLURM_MPI_TYPE")) return "";
  if (!is_mpich(command, spec::value_of(environment, "PATH"), directory))
    return mpi_for_open_mpi(environment);
  return has_mpi("pmi2") ? "pmi2" : "";
}

}  // namespace sgang::slurm
