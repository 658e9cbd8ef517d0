#include "launcher/plan/hooks.h"

#include <fmt/core.h>

#include "base/text.h"
#include "launcher/command/exit_status.h"
#include "launcher/command/shell_words.h"
#include "launcher/plan/task.h"

namespace sgang::plan {
namespace {

// Unlike `set -e`, this leaves functions and sourced files to fail inside as they are used to.
constexpr std::string_view stop_at_failure =
    R"(trap 'sgang_status=$?; if ((${{#BASH_SOURCE[@]}} < 2)); then )"
    R"(echo "{} stopped at its line $LINENO" >&2; exit $sgang_status; fi' ERR; )";

// The submitter's PATH first, and then what only the profile added.
constexpr std::string_view restore_path =
    R"(IFS=: read -ra sgang_added <<<"$PATH"; PATH=${0}; unset {0}; )"
    R"(for sgang_entry in "${{sgang_added[@]}}"; do )"
    R"([[ :$PATH: == *":$sgang_entry:"* ]] || PATH+=:$sgang_entry; done; )";

// `activate` needs a shell function, which most .bashrc files define only for a terminal.
constexpr std::string_view define_on_first_use =
    R"sh(declare -F {0} >/dev/null || {0}() {{ unset -f {0}; eval "$({1})"; {0} "$@"; }}; )sh";

std::string module_commands(const spec::JobSpec& job, const Environment& environment) {
  const auto& [purge, use, load] = job.modules;
  if (job.modules.empty()) return "";
  std::string commands =
      "type module &>/dev/null || "
      "{ echo 'the job has modules, and a login shell here has no module command' >&2; exit 127; "
      "}; ";
  if (purge) commands += "module purge; ";
  for (const std::string& directory : use) {
    commands +=
        "module use " + spec::quote_for_bash(resolve_path(job, directory, environment)) + "; ";
  }
  for (const std::string& name : load)
    commands +=
        fmt::format("module load {0} || {{ echo cannot load the module {0} >&2; exit 1; }}; ",
                    spec::quote_for_bash(name));
  return commands;
}

}  // namespace

// What is added stays on the user's first line, so that bash's messages number the lines rightly.
std::string hook_script(const std::string& name, const std::string& lines) {
  return fmt::format(stop_at_failure, name) + spec::with_status_checks(lines, true) + "\n";
}

std::string setup_script(const spec::JobSpec& job, const Environment& environment,
                         const std::string& directory) {
  // At the end as well as on exit, since the user's lines may exit early or set their own trap.
  const std::string dump = fmt::format("/usr/bin/env -0 >/dev/fd/{}", exports_fd);
  return fmt::format(restore_path, kept_path_variable) +
         fmt::format(define_on_first_use, "conda", R"("${CONDA_EXE:-conda}" shell.bash hook)") +
         fmt::format(define_on_first_use, "micromamba", "micromamba shell hook --shell bash") +
         fmt::format("trap '{}' EXIT; ", dump) + fmt::format(stop_at_failure, "setup") +
         fmt::format("cd {}; {}{}\n\nsgang_status=$?; {}; exit $sgang_status\n",
                     spec::quote_for_bash(directory), module_commands(job, environment),
                     spec::with_status_checks(job.setup, true), dump);
}

}  // namespace sgang::plan
