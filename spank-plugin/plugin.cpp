// The entry points. Without one of the options each does nothing.
//
// None of the hooks that run as root on a node is here but init, which reads no file and cannot
// fail: a failure there would drain the node.
//
// The plugin is `optional`, and Slurm discards what such a plugin's hooks return. So a hook that
// fails ends its process, as Slurm does for a `required` one: the user's command before it has
// asked for anything, or one task before its program starts.

#include "plugin.h"

#include <dlfcn.h>
#include <slurm/slurm.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

extern "C" {
extern const char plugin_name[] = "sgang";
extern const char plugin_type[] = "spank";
extern const unsigned int plugin_version = SLURM_VERSION_NUMBER;
extern const unsigned int spank_plugin_version = 1;
}

namespace sgang::spank {
namespace {

Settings given;

// The plugin is PREFIX/lib/sgang/spank_sgang.so.
std::string command_beside_plugin() {
  Dl_info self{};
  if (::dladdr(&given, &self) == 0) return "sgang";
  std::string prefix = self.dli_fname;
  for (int up = 0; up < 3; ++up) prefix = prefix.substr(0, prefix.rfind('/'));
  return prefix + "/bin/sgang";
}

enum Option : uint8_t { job_option, framework_option };

int take_option(int id, const char* argument, int /*remote*/) noexcept {
  const bool none = argument == nullptr || std::string_view(argument) == "none";
  (id == job_option ? given.job : given.framework) = none ? "" : argument;
  return 0;
}

// Slurm copies the strings.
void add_option(spank_t spank, Option id, std::string name, std::string value, std::string help) {
  spank_option option{name.data(), value.data(), help.data(), 1, id, take_option};
  spank_option_register(spank, &option);
}

// No exception may reach Slurm.
template <typename Hook>
bool succeeds(const Hook& hook) noexcept {
  try {
    return (given.job.empty() && given.framework.empty()) || hook();
  } catch (const std::exception& error) {
    slurm_error("sgang: %s", error.what());
    return false;
  }
}

}  // namespace
}  // namespace sgang::spank

using namespace sgang::spank;

extern "C" int slurm_spank_init(spank_t spank, int count, char** arguments) {
  given.sgang = command_beside_plugin();
  for (int i = 0; i < count; ++i) {
    constexpr std::string_view key = "sgang=";
    if (const std::string_view argument = arguments[i]; argument.substr(0, key.size()) == key) {
      given.sgang = argument.substr(key.size());
    } else {
      slurm_error("sgang: ignoring the unknown argument %s in plugstack.conf", arguments[i]);
    }
  }
  add_option(spank, job_option, "sgang-job", "FILE",
             "Check an sgang job file, and give each task its role and environment.");
  add_option(spank, framework_option, "sgang-framework", "NAME",
             "Give each task the variables of pytorch, tensorflow, deepspeed, horovod, mpi, "
             "lightning or jax.");
  return 0;
}

extern "C" int slurm_spank_init_post_opt(spank_t /*spank*/, int /*count*/, char** /*arguments*/) {
  if (spank_context() != S_CTX_LOCAL && spank_context() != S_CTX_ALLOCATOR) return 0;
  if (!succeeds([] { return check_submission(given); })) std::exit(EXIT_FAILURE);
  return 0;
}

extern "C" int slurm_spank_task_init(spank_t spank, int /*count*/, char** /*arguments*/) {
  // This is a fork of slurmstepd, whose exit handlers are not the task's to run.
  if (!succeeds([&] { return set_up_task(given, spank); })) ::_exit(EXIT_FAILURE);
  return 0;
}
