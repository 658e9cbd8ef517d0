#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "plugin.h"

namespace sgang::spank {

bool check_submission(const Settings& settings) {
  const bool allocates = spank_context() == S_CTX_ALLOCATOR;
  // A step inherits its allocation's option, and gets the job as it was checked then: by now the
  // file may have been edited, or the directory changed.
  const char* const inherited = std::getenv(argument_variable);
  if (!allocates && inherited != nullptr && settings.job == inherited) return true;

  std::vector<std::string> arguments{"plugin-check", "--job=" + settings.job};
  if (allocates) arguments.emplace_back("--allocates");
  arguments.emplace_back("--");
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string word; std::getline(command_line, word, '\0');) arguments.push_back(word);

  const auto job = ask_sgang(settings, std::move(arguments), environ);
  return job && ::setenv(job_variable, job->c_str(), 1) == 0 &&
         ::setenv(argument_variable, settings.job.c_str(), 1) == 0;
}

bool check_step(const Settings& settings, spank_t spank) {
  uint32_t tasks = 0;
  uint32_t nodes = 0;
  if (spank_get_item(spank, S_JOB_TOTAL_TASK_COUNT, &tasks) != ESPANK_SUCCESS ||
      spank_get_item(spank, S_JOB_NNODES, &nodes) != ESPANK_SUCCESS || !runs_ranks(spank)) {
    return true;  // Each task checks again.
  }
  return ask_sgang(settings, {"plugin-fit", std::to_string(tasks), std::to_string(nodes)}, environ)
      .has_value();
}

}  // namespace sgang::spank
