#include "launcher/command/srun_arguments.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

// A long option may be cut short, while it stays the start of only one.
SrunOption known_by_start(const std::string& typed) {
  if (const SrunOption* exact = find_srun_option(typed)) return *exact;
  const auto starts = [&](const SrunOption& known) { return known.name.starts_with(typed); };
  if (std::ranges::count_if(srun_options(), starts) != 1) return {typed};
  return *std::ranges::find_if(srun_options(), starts);
}

}  // namespace

// srun's options from 22.05 to 26.05, as NAME or NAME:LETTER.
const std::vector<SrunOption>& srun_options() {
  static const std::vector<SrunOption> table = [] {
    std::vector<SrunOption> all;
    const auto add = [&](Takes takes, std::string_view names) {
      for (const std::string& entry : split(names, ' ')) {
        const std::vector<std::string> parts = split(entry, ':');
        all.push_back({parts[0], parts.size() > 1 ? parts[1][0] : '\0', takes});
      }
    };
    add(Takes::value,
        "accel-bind account:A acctg-freq bb bbf bcast-exclude begin:b chdir:D cluster "
        "cluster-constraint clusters:M comment constraint:C container container-id core-spec:S "
        "cores-per-socket cpu-bind cpu_bind cpu-freq cpus-per-gpu cpus-per-task:c deadline "
        "delay-boot dependency:d distribution:m epilog error:e exclude:x export extra "
        "extra-node-info:B gid gpu-bind gpu-freq gpus-per-node gpus-per-socket gpus-per-task "
        "gpus:G gres gres-flags het-group hint ignore-signals input:i job-name:J jobid licenses:L "
        "mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus mpi "
        "msg-timeout network nodefile:F nodelist:w nodes:N ntasks-per-core ntasks-per-gpu "
        "ntasks-per-node ntasks-per-socket ntasks-per-tres ntasks:n open-mode output:o pack-group "
        "partition:p power prefer priority profile prolog qos:q relative:r reservation resources "
        "runtime segment signal slurmd-debug sockets-per-node switches task-epilog task-prolog "
        "tasks-per-node thread-spec threads-per-core threads:T time-min time:t tmp treewidth "
        "tres-bind tres-per-task uid wait:W wckey");
    add(Takes::optional_value,
        "bcast compress exclusive external-launcher immediate:I kill-on-bad-exit:K nice no-kill:k "
        "oom-kill-step overlap propagate pty resv-ports send-libs x11");
    add(Takes::nothing,
        "async consolidate-segments contiguous disable-status:X exact help:h hold:H interactive "
        "label:l multi-prog no-allocate:Z overcommit:O oversubscribe:s preserve-env:E quiet:Q "
        "quit-on-interrupt reboot spread-job spread-segments stepmgr test-only unbuffered:u usage "
        "use-min-nodes verbose:v version:V wait-for-children whole");
    return all;
  }();
  return table;
}

const SrunOption* find_srun_option(std::string_view name) {
  const auto it = std::ranges::find(srun_options(), name, &SrunOption::name);
  return it == srun_options().end() ? nullptr : &*it;
}

bool is_srun_option(std::string_view name) { return find_srun_option(name) != nullptr; }

SlurmOptions read_srun_arguments(const std::vector<std::string>& words, size_t& at,
                                 const std::vector<std::string>& more) {
  SlurmOptions options;
  const auto add = [&](const SrunOption& known, std::optional<std::string> value) {
    if (!value && known.takes == Takes::value) {
      if (at == words.size()) throw InputError("the option --{} needs a value", known.name);
      value = words[at++];
    }
    const std::string name = known.name == "tasks-per-node" ? "ntasks-per-node" : known.name;
    options.push_back({name, value});
  };
  while (at < words.size() && words[at].size() > 1 && words[at][0] == '-' && words[at] != "--") {
    const std::string& word = words[at++];
    if (word[1] == '-') {
      const size_t equals = word.find('=');
      const std::string typed = word.substr(2, equals - 2);
      add(std::ranges::count(more, typed) > 0 ? SrunOption{typed, 0, Takes::value}
                                              : known_by_start(typed),
          equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1)));
      continue;
    }
    for (size_t i = 1; i < word.size(); ++i) {
      const auto known = std::ranges::find(srun_options(), word[i], &SrunOption::letter);
      if (known == srun_options().end()) throw InputError("srun has no option -{}", word[i]);
      const bool attached = known->takes != Takes::nothing && i + 1 < word.size();
      add(*known, attached ? std::optional(word.substr(i + 1)) : std::nullopt);
      if (attached) break;
    }
  }
  return options;
}

}  // namespace sgang::spec
