#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "plugin.h"

namespace sgang::spank {

namespace {

void add_command_line(std::vector<std::string>& arguments) {
  arguments.emplace_back("--");
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string word; std::getline(command_line, word, '\0');) arguments.push_back(word);
}

bool check_job(const Settings& settings, bool allocates) {
  if (settings.job.empty())
    return ::unsetenv(job_variable) == 0 && ::unsetenv(argument_variable) == 0;
  // A step inherits its allocation's option, and gets the job as it was checked then: by now the
  // file may have been edited, or the directory changed.
  const char* const inherited = std::getenv(argument_variable);
  if (!allocates && inherited != nullptr && settings.job == inherited) return true;

  std::vector<std::string> arguments{"plugin-check", "--job=" + settings.job};
  if (allocates) arguments.emplace_back("--allocates");
  add_command_line(arguments);

  const auto job = ask_sgang(settings, std::move(arguments), environ);
  return job && ::setenv(job_variable, job->c_str(), 1) == 0 &&
         ::setenv(argument_variable, settings.job.c_str(), 1) == 0;
}

}  // namespace

bool check_submission(const Settings& settings) {
  const bool allocates = spank_context() == S_CTX_ALLOCATOR;
  if (!check_job(settings, allocates)) return false;
  // With no srun to wait for, this only checks the framework's name.
  std::vector<std::string> arguments{"plugin-meet", "--framework", settings.framework, "--srun",
                                     std::to_string(allocates ? 0 : ::getpid())};
  add_command_line(arguments);
  const auto rendezvous = ask_sgang(settings, std::move(arguments), environ);
  return rendezvous && ::setenv(rendezvous_variable, rendezvous->c_str(), 1) == 0 &&
         ::setenv(framework_variable, settings.framework.c_str(), 1) == 0;
}

}  // namespace sgang::spank
