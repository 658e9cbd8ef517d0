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

void require_way_to_start_mpi(const std::vector<std::string>& command,
                              const process::Environment& environment, const fs::path& directory) {
  const std::string path = spec::value_of(environment, "PATH");
  const auto mpiexec = process::find_program("mpiexec", path);
  if (!mpiexec || has_mpi("pmix") || is_mpich(command, path, directory)) return;
  // "mpiexec (Open MPI) 5.0.7"
  const std::string said = process::capture({{*mpiexec, "--version"}, environment}).out;
  constexpr std::string_view name = "(Open MPI) ";
  const size_t found = said.find(name);
  if (found == std::string::npos) return;
  const std::string release = split(said.substr(found + name.size()), '\n').front();
  if (to_number<int>(split(release, '.').front()) >= 5) {
    throw InputError(
        "Open MPI {} needs PMIx to start under srun, and this Slurm has none; load Open MPI 4 or "
        "MPICH, or give the job an mpirun line and launch: once",
        release);
  }
}

}  // namespace sgang::slurm
