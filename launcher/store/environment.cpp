#include "launcher/store/environment.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "launcher/job/word_list.h"

namespace sgang::store {

bool belongs_to_allocation(const std::string& variable) {
  return spec::is_one_of(
      "SLURM* _SLURM* SRUN_* PMIX_* PMI_* OMPI_COMM_WORLD_* CUDA_VISIBLE_DEVICES "
      "ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL TMPDIR SGANG_* "
      // Slurm sets these from 23.11, for an mpirun that would start srun.
      "HYDRA_BOOTSTRAP HYDRA_LAUNCHER_EXTRA_ARGS I_MPI_HYDRA_BOOTSTRAP* "
      "OMPI_MCA_plm_slurm_args PRTE_MCA_plm_slurm_args",
      variable);
}

namespace {

bool belongs_to_login(const std::string& variable, const process::Environment& environment) {
  // Programs have uses of their own for these two, which sbatch and screen set.
  if (variable == "ENVIRONMENT") return environment.at(variable) == "BATCH";
  if (variable == "WINDOW") return environment.contains("STY");
  constexpr std::string_view of_shell =
      "_ PWD OLDPWD SHLVL PS1 PS2 PROMPT_COMMAND HISTSIZE HISTFILE* HISTCONTROL HISTTIMEFORMAT "
      "MAIL LOGNAME HOST HOSTNAME REMOTEHOST EDITOR VISUAL PAGER LESS LESSOPEN LESSCLOSE BROWSER "
      "MOTD_SHOWN";
  constexpr std::string_view of_terminal =
      "TERM TERM_PROGRAM* TERM_SESSION_ID TERMCAP COLORTERM COLORFGBG LS_COLORS NO_COLOR COLUMNS "
      "LINES DISPLAY XAUTHORITY WINDOWID STY TMUX TMUX_* ZELLIJ* LC_TERMINAL* VSCODE_* GIT_ASKPASS "
      "JPY_*";
  constexpr std::string_view of_session =
      "SSH_* KRB5CCNAME XDG_SESSION_* XDG_RUNTIME_DIR DBUS_* GPG_TTY SELINUX_* SUDO_*";
  return spec::is_one_of(of_shell, variable) || spec::is_one_of(of_terminal, variable) ||
         spec::is_one_of(of_session, variable);
}

}  // namespace

bool is_named_like_a_secret(const std::string& variable) {
  const std::vector<std::string> words = split(lower(variable), '_');
  // Not in the plural, nor before another word, as in MAX_TOKENS and TOKEN_LIMIT.
  return spec::is_one_of("token key apikey pass pwd auth", words.back()) ||
         std::ranges::any_of(words, [](const std::string& word) {
           return spec::is_one_of("secret* passw* credential*", word);
         });
}

EnvironmentDigests EnvironmentDigests::of(const process::Environment& environment) {
  EnvironmentDigests digests;
  for (const auto& [name, value] : environment) {
    if (belongs_to_login(name, environment) || belongs_to_allocation(name) || !is_utf8(name))
      continue;
    const std::string entry = name + '=' + value;
    const std::string digest = fmt::format("{:016x}", XXH3_64bits(entry.data(), entry.size()));
    // The digest is so short that many guesses match it, even for a weak password.
    digests.variables[name] = digest.substr(0, is_named_like_a_secret(name) ? 4 : 8);
  }
  return digests;
}

std::vector<std::string> EnvironmentDigests::differences(const EnvironmentDigests& now) const {
  std::vector<std::string> lines;
  for (const auto& [name, digest] : variables) {
    const auto found = now.variables.find(name);
    if (found == now.variables.end()) {
      lines.push_back(name + " was set, and is not now");
    } else if (found->second != digest) {
      lines.push_back(name + " has another value");
    }
  }
  for (const auto& [name, digest] : now.variables) {
    if (!variables.contains(name)) lines.push_back(name + " is set, and was not before");
  }
  return lines;
}

}  // namespace sgang::store
