#include "launcher/plan/limits.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "launcher/job/expand.h"

namespace sgang::plan {
namespace {

using Partition = std::map<std::string, std::string>;

std::vector<Partition> read_partitions(std::string_view text) {
  std::vector<Partition> partitions;
  for (const std::string& line : split(text, '\n')) {
    Partition& partition = partitions.emplace_back();
    for (const std::string& word : split(line, ' ')) {
      const size_t equals = word.find('=');
      if (equals != std::string::npos) partition[word.substr(0, equals)] = word.substr(equals + 1);
    }
  }
  return partitions;
}

std::string option_of(const spec::JobSpec& job, const spec::Role& role, std::string_view name) {
  const spec::SlurmOption* option = spec::find_option(role.slurm, name);
  if (option == nullptr) option = job.slurm_option(name);
  return option != nullptr ? option->value.value_or("") : "";
}

int64_t least_nodes_of(const spec::JobSpec& job, const spec::Role& role) {
  if (role.per_node != 0) return role.min_replicas / role.per_node;
  return to_number<int>(split(option_of(job, role, "nodes"), '-').front()).value_or(1);
}

// `taken` nodes of the partition go to the job's earlier components.
std::optional<Excess> excess_in(const spec::JobSpec& job, const spec::Role& role,
                                Partition partition, int64_t taken) {
  const std::string name = partition["PartitionName"];
  const std::string time_key = option_of(job, role, "time-min").empty() ? "time" : "time-min";
  const std::string time = option_of(job, role, time_key);
  if (const auto most = spec::parse_duration(partition["MaxTime"]);
      most && (time == "UNLIMITED" || spec::parse_duration(time) > most)) {
    return Excess{
        "slurm." + time_key,
        fmt::format("the partition {} allows {}; ask for no more, and sgang requeues the "
                    "job at its time limit{}",
                    name, spec::format_duration(*most),
                    job.takes_steps() || job.restart.requeue ? "" : " if restart.requeue is set")};
  }

  const std::vector<std::string> range = split(option_of(job, role, "nodes"), '-');
  const int64_t least_nodes = least_nodes_of(job, role);
  const int64_t most_nodes =
      role.nodes != 0 ? role.nodes : to_number<int>(range.back()).value_or(role.tasks());
  const int64_t on_a_node = std::max(role.per_node, 1);
  const auto memory = static_cast<int64_t>(role.memory.value_or(spec::Mebibytes{}));
  struct Limit {
    const char* field;
    int64_t asked;
    const char* what;
  };
  const std::string key = "roles." + role.name;
  for (const auto& [field, asked, what] :
       {Limit{"MaxNodes", least_nodes, "nodes"},
        {"TotalNodes", taken + least_nodes,
         taken == 0 ? "nodes" : "nodes, as roles that differ share none"},
        {"TotalCPUs", int64_t{role.min_replicas} * role.cpus, "CPUs"},
        {"MaxCPUsPerNode", on_a_node * role.cpus, "CPUs on a node"},
        {"MaxMemPerNode", on_a_node * memory, "MiB on a node"}}) {
    if (const auto limit = to_number<int64_t>(partition[field]); limit && asked > *limit) {
      return Excess{key, fmt::format("it needs {} {}, and the partition {} has {}={}", asked, what,
                                     name, field, *limit)};
    }
  }
  if (const auto least = to_number<int64_t>(partition["MinNodes"]); least > most_nodes) {
    return Excess{key, fmt::format("it can use {}, and the partition {} has MinNodes={}",
                                   counted(most_nodes, "node"), name, *least)};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Excess> find_excess(const spec::JobSpec& job, std::string_view partitions,
                                  const std::string& otherwise) {
  const std::vector<Partition> known = read_partitions(partitions);
  std::map<std::string, int64_t> taken;
  for (const spec::Role& role : components(job)) {
    std::string named = option_of(job, role, "partition");
    if (named.empty()) named = otherwise;
    std::optional<Excess> excess;
    // Of several, one that fits is enough. Slurm itself refuses a name that it does not know.
    for (const std::string& name : split(named, ',')) {
      const auto partition = std::ranges::find_if(known, [&](const Partition& one) {
        return name.empty() ? spec::value_of(one, "Default") == "YES"
                            : spec::value_of(one, "PartitionName") == name;
      });
      excess =
          partition == known.end() ? std::nullopt : excess_in(job, role, *partition, taken[named]);
      if (!excess) break;
      excess->partition = spec::value_of(*partition, "PartitionName");
    }
    if (excess) {
      excess->has_qos = !option_of(job, role, "qos").empty();
      return excess;
    }
    if (named.find(',') == std::string::npos) taken[named] += least_nodes_of(job, role);
  }
  return std::nullopt;
}

}  // namespace sgang::plan
