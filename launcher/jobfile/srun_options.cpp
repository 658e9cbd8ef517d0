#include "launcher/jobfile/srun_options.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

enum class Takes : uint8_t { nothing, value, optional_value };

struct Known {
  std::string name;
  char letter = 0;
  Takes takes = Takes::nothing;
};

// srun's options from 22.05 to 26.05, as NAME or NAME:LETTER.
const std::vector<Known>& srun_table() {
  static const std::vector<Known> table = [] {
    std::vector<Known> all;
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

const Known* known_as(std::string_view name) {
  const auto it = std::ranges::find(srun_table(), name, &Known::name);
  return it == srun_table().end() ? nullptr : &*it;
}

// A long option may be cut short, while it stays the start of only one.
Known known_by_start(const std::string& typed) {
  if (const Known* exact = known_as(typed)) return *exact;
  const auto starts = [&](const Known& known) { return known.name.starts_with(typed); };
  if (std::ranges::count_if(srun_table(), starts) != 1) return {typed};
  return *std::ranges::find_if(srun_table(), starts);
}

std::string why_reserved(const std::string& name) {
  const auto among = [&](std::string_view names) {
    return std::ranges::count(split(names, ' '), name) > 0;
  };
  if (among("nodes ntasks ntasks-per-node tasks-per-node cpus-per-task cpus-per-gpu gpus gres "
            "gpus-per-node gpus-per-socket gpus-per-task ntasks-per-gpu tres-per-task het-group "
            "pack-group")) {
    return "the roles decide it";
  }
  if (among("no-kill kill-on-bad-exit wait")) return "the restart keys decide what ends the ranks";
  if (among("chdir")) return "use workdir";
  if (among("multi-prog")) return "give each role its command";
  if (among("bcast async help usage version test-only jobid clusters interactive")) {
    return "sgang cannot follow such a step";
  }
  return "";
}

}  // namespace

bool is_srun_option(std::string_view name) { return known_as(name) != nullptr; }

SlurmOptions read_srun_arguments(const std::vector<std::string>& words, size_t& at,
                                 const std::vector<std::string>& more) {
  SlurmOptions options;
  const auto add = [&](const Known& known, std::optional<std::string> value) {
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
      add(std::ranges::count(more, typed) > 0 ? Known{typed, 0, Takes::value}
                                              : known_by_start(typed),
          equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1)));
      continue;
    }
    for (size_t i = 1; i < word.size(); ++i) {
      const auto known = std::ranges::find(srun_table(), word[i], &Known::letter);
      if (known == srun_table().end()) throw InputError("srun has no option -{}", word[i]);
      const bool attached = known->takes != Takes::nothing && i + 1 < word.size();
      add(*known, attached ? std::optional(word.substr(i + 1)) : std::nullopt);
      if (attached) break;
    }
  }
  return options;
}

SlurmOptions read_srun_options(const Field& section) {
  SlurmOptions options;
  for (const Field& field : section.entries()) {
    const yaml::Location& where = field.node().key_location;
    std::string name = field.node().key;
    const bool verbatim = name.starts_with("--") && name.size() > 2;
    if (verbatim) name.erase(0, 2);
    if (!verbatim) std::ranges::replace(name, '_', '-');
    const Known* const known = known_as(name);
    if (known == nullptr && !verbatim) {
      std::vector<std::string> names;
      for (const Known& other : srun_table()) names.push_back(other.name);
      if (nearest(name, names)) field.unknown(names);
      where.refuse("srun has no option {}; write one that your site adds as \"--{}\"", quote(name),
                   name);
    }
    if (const std::string why = why_reserved(name); !why.empty()) {
      where.refuse("{} cannot be set: {}", field.path(), why);
    }
    if (find_option(options, name) != nullptr) where.refuse("duplicate key {}", quote(name));
    const Takes takes = known != nullptr ? known->takes : Takes::optional_value;
    if (field.is(yaml::Node::Kind::null)) {
      if (takes == Takes::value) continue;
      where.refuse("{} needs a value, such as true", field.path());
    }
    if (takes == Takes::nothing || (takes != Takes::value && field.looks_boolean())) {
      if (field.boolean()) options.push_back({name});
    } else {
      options.push_back({name, field.joined_line()});
    }
  }
  return options;
}

}  // namespace sgang::spec
