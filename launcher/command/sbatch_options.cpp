#include "launcher/command/sbatch_options.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

// sbatch's long options from 22.05 to 26.05, by whether they take a value.
constexpr std::string_view valued_options =
    "account acctg-freq array batch bb bbf begin cluster-constraint comment constraint container "
    "container-id core-spec cores-per-socket cpu-freq cpus-per-task deadline delay-boot "
    "dependency distribution error exclude export export-file extra extra-node-info gpu-bind "
    "gpu-freq gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type "
    "mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network "
    "nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-node ntasks-per-socket output "
    "partition power prefer priority profile qos reservation resources runtime segment "
    "sockets-per-node switches thread-spec threads-per-core time time-min tmp tres-bind "
    "wait-all-nodes wckey";
constexpr std::string_view flag_options =
    "consolidate-segments contiguous get-user-env hold no-requeue overcommit oversubscribe "
    "reboot spread-job spread-segments stepmgr use-min-nodes";
constexpr std::string_view optional_value_options =
    "exclusive nice oom-kill-step propagate requeue resv-ports";
// Those that a job file cannot have under `slurm`.
constexpr std::string_view other_valued_options =
    "chdir cluster clusters cpus-per-gpu gid gpus gpus-per-node gpus-per-socket gpus-per-task "
    "ntasks-per-gpu open-mode signal tasks-per-node tres-per-task uid wrap";
constexpr std::string_view other_flag_options =
    "help ignore-pbs no-kill parsable quiet test-only usage verbose version wait";

constexpr std::string_view sbatch_letters =
    "a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir "
    "e:error F:nodefile G:gpus h:help H:hold i:input J:job-name k:no-kill L:licenses "
    "m:distribution M:clusters n:ntasks N:nodes o:output O:overcommit p:partition q:qos Q:quiet "
    "s:oversubscribe S:core-spec t:time v:verbose V:version w:nodelist W:wait x:exclude";

bool needs_value(std::string_view name) {
  return takes_value(name) || is_one_of(other_valued_options, name) || name.starts_with("sgang-");
}

// A long option may be cut short, while it stays the start of only one.
std::string full_name(const std::string& typed) {
  static const std::vector<std::string> names =
      split(fmt::format("{} {} {}", join(sbatch_option_names(), " "), other_valued_options,
                        other_flag_options),
            ' ');
  std::vector<std::string> found;
  for (const std::string& name : names) {
    if (name == typed) {
      found = {name};
      break;
    }
    if (name.starts_with(typed)) found.push_back(name);
  }
  if (found.size() > 1) throw InputError("--{} may be any of --{}", typed, join(found, ", --"));
  if (found.empty()) return typed;
  if (found[0] == "cluster") return "clusters";
  return found[0] == "tasks-per-node" ? "ntasks-per-node" : found[0];
}

std::string name_of_letter(char letter) {
  const size_t at = sbatch_letters.find(std::string{letter, ':'});
  if (at == std::string::npos) {
    throw InputError("sbatch has no option {}", quote(std::string{'-', letter}));
  }
  return std::string(sbatch_letters.substr(at + 2, sbatch_letters.find(' ', at) - at - 2));
}

}  // namespace

std::vector<std::string> sbatch_option_names() {
  return split(fmt::format("{} {} {}", valued_options, flag_options, optional_value_options), ' ');
}

bool is_sbatch_option(std::string_view name) {
  return takes_value(name) || takes_no_value(name) || is_one_of(optional_value_options, name);
}

bool is_site_option(std::string_view name) {
  return !is_sbatch_option(name) && !is_one_of(other_valued_options, name) &&
         !is_one_of(other_flag_options, name);
}

bool takes_value(std::string_view name) { return is_one_of(valued_options, name); }
bool takes_no_value(std::string_view name) { return is_one_of(flag_options, name); }

SlurmOptions read_sbatch_option(const std::vector<std::string>& words, size_t& at) {
  const std::string& word = words[at++];
  SlurmOptions options;
  const auto add = [&](const std::string& name, std::optional<std::string> value) {
    if (!value && needs_value(name)) {
      if (at == words.size()) throw InputError("the option --{} needs a value", name);
      value = words[at++];
    }
    const bool is_flag = takes_no_value(name) || is_one_of(other_flag_options, name);
    if (value && is_flag && !is_one_of("get-user-env no-kill", name)) {
      throw InputError("the option --{} takes no value", name);
    }
    options.push_back({name, value});
  };
  if (word.starts_with("--")) {
    const size_t equals = word.find('=');
    const std::string typed = word.substr(2, equals - 2);
    if (typed.empty()) throw InputError("{} is not an option", quote(word));
    add(full_name(typed),
        equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1)));
    return options;
  }
  for (size_t i = 1; i < word.size(); ++i) {
    const std::string name = name_of_letter(word[i]);
    const bool attached = (needs_value(name) || name == "no-kill") && i + 1 < word.size();
    add(name, attached ? std::optional(word.substr(i + 1)) : std::nullopt);
    if (attached) break;
  }
  return options;
}

}  // namespace sgang::spec
