#pragma once

// It declares the hooks outside its own extern "C".
extern "C" {
#include <slurm/spank.h>
}

#include <optional>
#include <string>
#include <vector>

namespace sgang::spank {

inline constexpr const char* framework_variable = "SLURM_SGANG_FRAMEWORK";
inline constexpr const char* rendezvous_variable = "SLURM_SGANG_RENDEZVOUS";
// The checked job, and the option's argument that it came from.
inline constexpr const char* job_variable = "SLURM_SGANG_JOB";
inline constexpr const char* argument_variable = "SLURM_SGANG_JOB_ARGUMENT";

struct Settings {
  std::string sgang;  // the command
  // The options' arguments, or empty.
  std::string job;
  std::string framework;
};

// Runs sgang with these arguments and this environment, and returns its standard output. Nothing if
// it fails, in which case it has said why on standard error.
std::optional<std::string> ask_sgang(const Settings& settings, std::vector<std::string> arguments,
                                     char** environment);

// In sbatch, salloc and srun.
bool check_submission(const Settings& settings);
// In each task, as the user.
bool set_up_task(const Settings& settings, spank_t spank);

}  // namespace sgang::spank
