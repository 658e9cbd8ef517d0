#include <slurm/slurm.h>

#include <sstream>

#include "plugin.h"

namespace sgang::spank {

namespace {

// False for a batch script, salloc's shell and the external step.
bool runs_ranks(spank_t spank) {
  uint32_t step = 0;
  return spank_get_item(spank, S_JOB_STEPID, &step) == ESPANK_SUCCESS &&
         step <= SLURM_MAX_NORMAL_STEP_ID;
}

}  // namespace

// The step's shape is checked here too: srun would leave the step allocated if its own hook failed.
bool set_up_task(const Settings& settings, spank_t spank) {
  if (!runs_ranks(spank)) return true;
  char** environment = nullptr;
  int count = 0;
  char** command = nullptr;
  if (spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS ||
      spank_get_item(spank, S_JOB_ARGV, &count, &command) != ESPANK_SUCCESS) {
    return false;
  }
  std::vector<std::string> arguments{"plugin-task", "--framework", settings.framework, "--"};
  arguments.insert(arguments.end(), command, command + count);
  const auto changes = ask_sgang(settings, std::move(arguments), environment);
  if (!changes) return false;

  std::istringstream stream(*changes);
  for (std::string change; std::getline(stream, change, '\0');) {
    const size_t equals = change.find('=');
    const std::string name = change.substr(0, equals);
    const spank_err_t result = equals == std::string::npos
                                   ? spank_unsetenv(spank, name.c_str())
                                   : spank_setenv(spank, name.c_str(), &change[equals + 1], 1);
    if (result != ESPANK_SUCCESS) {
      slurm_error("sgang: cannot set %s: %s", name.c_str(), spank_strerror(result));
      return false;
    }
  }
  return true;
}

}  // namespace sgang::spank
