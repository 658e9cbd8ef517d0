#include "launcher/command/shell_commands.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/text.h"
#include "launcher/command/launchers.h"

namespace sgang::spec {
namespace {

struct Wrapper {
  std::string_view names;
  std::string_view options_with_value;
  std::string_view verb;
  bool has_operand = false;  // as timeout has its duration
};

constexpr std::array wrappers{
    // First, since the parser takes the bare word off a command, and leaves its options.
    Wrapper{"env exec time", "-u --unset -C --chdir -a -f --format -o --output"},
    Wrapper{"timeout", "-s --signal -k --kill-after", "", true},
    Wrapper{"chrt flock taskset", "-w", "", true},
    Wrapper{"numactl", "-N -m -C -i -p --cpunodebind --membind --physcpubind --interleave"},
    Wrapper{"stdbuf", "-i -o -e"},
    Wrapper{"ionice nice", "-n -c"},
    Wrapper{"command dumb-init nohup setsid tini unbuffer xvfb-run", "-s"},
    Wrapper{"conda mamba micromamba", "-n --name -p --prefix --cwd", "run"},
    Wrapper{"pdm pipenv pixi poetry uv",
            "-e -p --python --with --extra --group --project --directory --env-file", "run"},
    Wrapper{"apptainer singularity",
            "-B --bind -H --home -W --workdir -o --overlay --pwd --cwd --env-file", "exec", true},
    Wrapper{"nsys", "-o --output -t --trace -f --force-overwrite -s -c -w", "profile"},
};

constexpr std::string_view utility_names =
    "apt apt-get awk aws basename bc cat chgrp chmod chown cmp column conda cp curl cut date "
    "deactivate df diff dirname dmesg dpkg du egrep ethtool fgrep file find free fuser gcc gcloud "
    "getent git grep gsutil gunzip gzip head hostname ibdev2netdev ibstat ibstatus ibv_devices "
    "ibv_devinfo id ifconfig ip jq killall ldconfig ldd ln locale ls lsb_release lsblk lscpu lsmod "
    "lsof lspci mail mamba md5sum micromamba mkdir ml module mount mv nc netstat nproc nslookup "
    "nvcc nvidia-smi ompi_info parallel pgrep ping pip pip3 pkill poetry printenv ps quota rclone "
    "readlink realpath rg rm rmdir rocm-smi rocminfo rsync sacct scontrol scp sed seq service "
    "sha256sum shuf sinfo sleep sort spack squeue ss ssh stat sudo sync sysctl tail tar tee top "
    "touch tr tree ts uname uniq unzip uptime uv wandb wc wget whereis which whoami xargs yes yum "
    "zcat zgrep";

bool is_utility(std::string_view name) {
  return is_builtin(name) || is_one_of(utility_names, name);
}

// `otherwise` is for one that is given no script.
Purpose interpreters_purpose(const std::vector<std::string>& words, Purpose otherwise) {
  const bool shell = is_one_of("bash dash sh zsh", program_name(words[0]));
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (is_one_of("--version -V --help", word)) return Purpose::utility;
    if (word == "-m" && i + 1 < words.size()) {
      return is_one_of("pip ensurepip torch.utils.collect_env", words[i + 1]) ? Purpose::utility
                                                                              : Purpose::program;
    }
    if (!word.starts_with('-')) return is_utility(word) ? Purpose::utility : Purpose::program;
    if (word == "-") break;
    if (word[1] != '-' && (word.ends_with('c') || (!shell && word.ends_with('e')))) {
      return shell ? Purpose::unknown : Purpose::snippet;
    }
    if (is_one_of("-W -X", word) || (shell && word.ends_with('o'))) ++i;
  }
  return otherwise;
}

}  // namespace

size_t behind_wrappers(const std::vector<std::string>& words) {
  size_t at = 0;
  while (at < words.size()) {
    const bool named = at > 0 || !words[0].starts_with('-');
    const auto* const wrapper = std::ranges::find_if(wrappers, [&](const Wrapper& one) {
      return !named || (is_one_of(one.names, program_name(words[at])) &&
                        (one.verb.empty() || (at + 1 < words.size() && words[at + 1] == one.verb)));
    });
    if (wrapper == wrappers.end()) return at;
    if (named) at += wrapper->verb.empty() ? 1U : 2U;
    for (;
         at < words.size() && (words[at].starts_with('-') || words[at].find('=') != words[at].npos);
         ++at) {
      if (at > 0 && words[at - 1] == "command" && is_one_of("-v -V", words[at]))
        return words.size();
      if (is_one_of(wrapper->options_with_value, words[at])) ++at;
    }
    if (wrapper->has_operand) ++at;
  }
  return words.size();
}

std::vector<std::string> without_wrappers(const std::vector<std::string>& words) {
  return {words.begin() + static_cast<std::ptrdiff_t>(behind_wrappers(words)), words.end()};
}

std::vector<std::string> names_within(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; }, ' ');
  return split(text, ' ');
}

Purpose purpose_of(const std::vector<std::string>& words) {
  const std::vector<std::string> own = without_wrappers(words);
  if (own.empty()) return Purpose::utility;
  const std::string& first = own[0];
  const std::string_view name = program_name(first);
  if (first == "eval") {
    // `eval "$(tool init)"` sets up the shell.
    if (own.size() == 1 || own[1].starts_with("$(") || own[1].starts_with('`')) {
      return Purpose::utility;
    }
    std::vector<std::string> inner;
    for (size_t i = 1; i < own.size(); ++i) {
      for (ShellToken& token : shell_tokens(own[i]).tokens) {
        // Then the status need not be the first command's.
        if (token.kind == ShellToken::Kind::control) return Purpose::unknown;
        if (token.word.text != "eval") inner.push_back(std::move(token.word.text));
      }
    }
    return purpose_of(inner);
  }
  const bool only_asks = own.size() == 2 && is_one_of("--version -V --help -h", own[1]);
  if (only_asks || first.starts_with("((") || is_utility(name)) return Purpose::utility;
  if (name.starts_with("python") ||
      is_one_of("Rscript bash dash julia node perl ruby sh zsh", name)) {
    return interpreters_purpose(own, Purpose::unknown);
  }
  if (first.starts_with('$')) return interpreters_purpose(own, Purpose::program);
  if (name != first || name.ends_with(".py") || name.ends_with(".sh") || find_launcher(own)) {
    return Purpose::program;
  }
  if (!is_plain_word(first)) return Purpose::utility;
  // As `llamafactory-cli train sft.yaml`.
  const auto tells_of_work = [](std::string_view word) {
    return is_one_of("finetune fit launch pretrain train", word) || word.ends_with(".py") ||
           word.ends_with(".yaml") || word.ends_with(".yml");
  };
  return std::ranges::any_of(own, tells_of_work) ? Purpose::program : Purpose::unknown;
}

}  // namespace sgang::spec
