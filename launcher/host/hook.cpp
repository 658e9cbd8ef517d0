#include "launcher/host/hook.h"

#include <fcntl.h>

#include "base/error.h"
#include "launcher/host/node_lock.h"
#include "launcher/host/stage.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/hooks.h"
#include "launcher/plan/task.h"

namespace sgang::host {

Hook::Hook(const std::string& script, process::Environment environment)
    : nothing_(open_file("/dev/null", O_RDONLY)),
      script_(process::memory_file(script)),
      command_{.arguments = {"bash", fmt::format("/dev/fd/{}", plan::script_fd)},
               .environment = std::move(environment),
               .descriptors = {{STDIN_FILENO, nothing_.get()}, {plan::script_fd, script_.get()}}} {}

Hook::Hook(const std::string& name, const std::string& lines, process::Environment environment)
    : Hook(plan::hook_script(name, lines), std::move(environment)) {}

Hook Hook::setup(const spec::JobSpec& job, process::Environment environment) {
  const std::string script = plan::setup_script(job, environment, hook_directory(job, environment));
  environment[plan::kept_path_variable] = spec::value_of(environment, "PATH");
  Hook hook(script, std::move(environment));
  hook.command_.arguments.insert(hook.command_.arguments.begin() + 1, "--login");
  hook.exports_ = process::memory_file("");
  hook.command_.descriptors[plan::exports_fd] = hook.exports_.get();
  return hook;
}

std::string Hook::exports() const {
  process::Environment before = command_.environment;
  process::Environment after =
      plan::with_changes({}, read_file(fmt::format("/dev/fd/{}", exports_.get())));
  if (after.empty()) throw Error("setup ended without its exports; it must not use exec");
  for (const char* shells : {"SHLVL", "_", "PWD", "OLDPWD", plan::kept_path_variable}) {
    before.erase(shells);
    after.erase(shells);
  }
  return plan::changes_between(before, after);
}

std::string hook_directory(const spec::JobSpec& job, const process::Environment& environment) {
  try {
    const spec::Role& role = job.roles.front();
    const fs::path path = host_path(job, role, rank_directory(job, role, environment), environment);
    // It may be only in an image, or be made by a mount.
    std::error_code ignored;
    const bool usable = fs::is_directory(path, ignored) && ::access(path.c_str(), X_OK) == 0;
    return usable || !needs_staging(job) ? path.native() : job.directory;
  } catch (const InputError&) {
    return job.directory;
  }
}

void set_up_node(const std::string& lines, const process::Environment& environment) {
  const fs::path scratch = fs::path(spec::value_of(environment, "SGANG_TMPDIR")).parent_path();
  const Fd lock = lock_on_node(scratch / "lock");
  if (fs::exists(scratch / "ready")) return;
  Hook hook("node_setup", lines, environment);
  // The rank's standard output is its program's alone.
  hook.command().descriptors[STDOUT_FILENO] = STDERR_FILENO;
  if (const process::Exit exit = process::wait_for(process::spawn(hook.command())); !exit.ok()) {
    throw Error("node_setup {}", exit.text());
  }
  open_file(scratch / "ready", O_WRONLY | O_CREAT);
}

}  // namespace sgang::host
