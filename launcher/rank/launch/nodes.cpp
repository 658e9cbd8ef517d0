// A launcher that starts once and logs in to the other nodes: mpirun, horovodrun or deepspeed.

#include <algorithm>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/command/dialects/hosts.h"
#include "launcher/plan/gpus.h"
#include "launcher/rank/launch/remote.h"
#include "launcher/rank/launch/start.h"

namespace sgang::rank {
namespace {

class Nodes {
 public:
  explicit Nodes(LauncherStart& start)
      : start_(start),
        launcher_(start.launcher),
        environment_(start.command.environment),
        nodes_(start.context.nodes) {
    if (nodes_.empty()) nodes_.push_back({{.node = node_name()}, start.context.replicas()});
  }

  void arrange() {
    using Kind = spec::Launcher::Kind;
    if (std::cmp_greater(launcher_.nodes, nodes_.size())) {
      throw InputError("{} asks for {} nodes, and has {}; {}", launcher_.name, launcher_.nodes,
                       nodes_.size(),
                       start_.context.place.nodes > 1 && !start_.context.once ? "set launch: once"
                                                                              : "make them agree");
    }
    name_hosts();
    const int workers = share_ranks();
    leave_task_to_launcher(start_, workers);
    describe_nodes_to_mpi(start_.context, nodes_, environment_);
    if (nodes_.size() > 1) put_logins_on_path(start_.context, environment_);
    if (launcher_.kind == Kind::mpirun) rename_mpiruns_hosts();
    if (launcher_.kind == Kind::horovodrun) give_horovodrun_hosts();
    if (launcher_.kind == Kind::deepspeed) give_deepspeed_hosts();
  }

 private:
  JobNode* node_called(const std::string& name) {
    if (name == "localhost" || name == "127.0.0.1" || name == host_name()) return nodes_.data();
    const auto node = std::ranges::find_if(nodes_, [&](const JobNode& one) {
      return one.first.node == name || one.first.address == name;
    });
    return node == nodes_.end() ? nullptr : &*node;
  }

  // Hosts that are not this job's are another cluster's, and stand for our nodes in their order.
  void name_hosts() {
    const bool ours =
        std::ranges::all_of(launcher_.hosts, [&](auto& one) { return node_called(one.name); });
    for (size_t i = 0; i < launcher_.hosts.size(); ++i) {
      const spec::LauncherHost& host = launcher_.hosts[i];
      JobNode& node = ours ? *node_called(host.name) : nodes_[i];
      names_[host.name] = node.first.node;
      node.tasks = std::max(node.tasks, host.ranks);
      used_.push_back({node.first.node, host.ranks, host.gpus});
    }
  }

  // Returns the most that a node gets.
  int share_ranks() {
    if (used_.empty()) {
      const int count = launcher_.nodes != 0 ? launcher_.nodes : static_cast<int>(nodes_.size());
      int slots = 0;
      for (int i = 0; i < count; ++i) slots += nodes_[i].tasks;
      // A task for each node, with CPUs for several ranks, is how many scripts ask.
      const bool more = launcher_.per_node != 0 || launcher_.ranks > slots ||
                        (launcher_.counts != spec::Launcher::Counts::nothing && slots == count);
      const int each = workers_on_node(start_);
      int left = launcher_.ranks != 0 ? launcher_.ranks : INT32_MAX;
      for (int i = 0; i < count && left > 0; ++i) {
        left -=
            used_.emplace_back(nodes_[i].first.node, std::min(more ? each : nodes_[i].tasks, left))
                .ranks;
        if (start_.context.cpus * nodes_[i].tasks >= each && more)
          nodes_[i].tasks = std::max(nodes_[i].tasks, each);
      }
    }
    return std::ranges::max(used_, {}, &spec::LauncherHost::ranks).ranks;
  }

  std::string host_file(const std::string& text) const {
    const fs::path path = fs::path(start_.context.scratch) / ("hosts-" + random_hex(4));
    replace_file(path, text + "\n", Durability::cached);
    return path;
  }

  void replace(std::string_view removed, const std::vector<std::string>& added) {
    start_.command.arguments =
        spec::with_options(start_.command.arguments, launcher_, removed, added);
  }

  // The lists keep their syntax, which differs from one MPI to another.
  void rename_mpiruns_hosts() {
    if (!launcher_.unread_file.empty()) return replace("hostfile", {});
    std::vector<std::string>& words = start_.command.arguments;
    const bool ours =
        std::ranges::all_of(names_, [](auto& name) { return name.first == name.second; });
    if (launcher_.option(":") != nullptr && ours) return;
    for (const spec::LauncherOption& option : launcher_.options) {
      if (option.name != "host" && option.name != "hostfile") continue;
      const std::string value =
          option.name == "host"
              ? spec::with_host_names(option.value(), ',', names_)
              : host_file(spec::with_host_names(read_file(option.value()), '\n', names_));
      words[option.end - 1] = option.end == option.at + 1 ? option.typed + "=" + value : value;
    }
  }

  void give_horovodrun_hosts() {
    std::vector<std::string> hosts;
    for (const spec::LauncherHost& host : used_)
      hosts.push_back(
          fmt::format("{}:{}", nodes_.size() == 1 ? "localhost" : host.name, host.ranks));
    replace("hosts hostfile host-discovery-script min-np max-np slots-per-host",
            {"-H", join(hosts, ",")});
  }

  void give_deepspeed_hosts() {
    const bool local = nodes_.size() == 1 && launcher_.option("force-multi") == nullptr;
    // It then counts the GPUs that it sees.
    const bool by_gpus = launcher_.counts != spec::Launcher::Counts::nothing &&
                         (start_.context.replicas() == 1 || launcher_.option("exclude") != nullptr);
    if (local && by_gpus) return;
    std::vector<std::string> lines;
    std::vector<std::string> included;
    const int gpus = gpus_in_sight();
    for (const spec::LauncherHost& host : used_) {
      const bool by_number = !host.gpus.empty() && host.gpus.back() < gpus;
      lines.push_back(fmt::format("{} slots={}", host.name, by_number ? gpus : host.ranks));
      included.push_back(host.name);
      for (size_t i = 0; by_number && i < host.gpus.size(); ++i)
        included.back() += fmt::format("{}{}", i == 0 ? ':' : ',', host.gpus[i]);
    }
    const protocol::Endpoint& first = node_called(used_[0].name)->first;
    std::vector<std::string> added{"--hostfile=" + host_file(join(lines, "\n")),
                                   "--include=" + join(included, "@"), "--no_ssh_check",
                                   "--master_addr=" + (local ? "127.0.0.1" : first.address)};
    const protocol::Endpoint& master = start_.context.place.master;
    if (launcher_.option("master-port") == nullptr && master.port != 0)
      added.push_back(fmt::format("--master_port={}", master.port));
    replace("hostfile include exclude num-nodes num-gpus master-addr launcher launcher-args",
            added);
  }

  int gpus_in_sight() const { return static_cast<int>(plan::visible_gpus(environment_).size()); }

  LauncherStart& start_;
  const spec::Launcher& launcher_;
  process::Environment& environment_;
  std::vector<JobNode> nodes_;
  std::map<std::string, std::string> names_;  // the launcher's for a node, and Slurm's
  std::vector<spec::LauncherHost> used_;      // by Slurm's names
};

}  // namespace

process::Command with_nodes(LauncherStart start) {
  Nodes(start).arrange();
  return start.command;
}

}  // namespace sgang::rank
