// A launcher that starts on each node: torchrun, accelerate launch, or deepspeed --no_ssh.

#include <netdb.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"
#include "launcher/rank/launch/start.h"

namespace sgang::rank {
namespace {

enum class Host : uint8_t { unknown, loopback, this_node, elsewhere };

Host locate(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(name.c_str(), nullptr, &hints, &found) != 0) return Host::unknown;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    ::getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(), nullptr, 0,
                  NI_NUMERICHOST);
    const std::string address = text.data();
    // Debian gives a host's own name a loopback address.
    if (protocol::is_loopback(address) || address == "0.0.0.0")
      return name == "localhost" || name == address ? Host::loopback : Host::this_node;
    if (!protocol::interface_of(address).empty()) return Host::this_node;
  }
  return Host::elsewhere;
}

// The launchers of this step that must find each other.
struct Company {
  int size = 1;
  int index = 0;
};

class Rendezvous {
 public:
  explicit Rendezvous(LauncherStart& start)
      : start_(start),
        launcher_(start.launcher),
        place_(start.context.place),
        accelerate_(launcher_.kind == spec::Launcher::Kind::accelerate) {}

  void arrange() {
    drop_missing_etcd();
    const Company company = find_company();
    const int workers = workers_on_node(start_);
    require_possible_counts();
    if (company.size > 1) {
      check_wiring(company);
      join(company);
    } else if (std::max(launcher_.nodes, launcher_.least_nodes) > 1) {
      require_own_wiring();
    } else if (start_.expected) {
      stay_on_node();
    }
    if (start_.expected) add_count(company, workers);
    if (accelerate_ && launcher_.option("gpu-ids") != nullptr) {
      choose_gpus(gpu_ids(launcher_), start_.command.environment);
      replace("gpu-ids", "all");
    }
    process::Command& command = start_.command;
    command.arguments = spec::with_options(command.arguments, launcher_, removed_, added_);
    leave_task_to_launcher(start_, workers);
  }

 private:
  bool given(std::string_view name) const { return launcher_.option(name) != nullptr; }
  const char* nodes_option() const {
    return accelerate_                                        ? "num-machines"
           : launcher_.kind == spec::Launcher::Kind::torchrun ? "nnodes"
                                                              : "num-nodes";
  }
  const char* rank_option() const { return accelerate_ ? "machine-rank" : "node-rank"; }
  const char* master_option() const {
    return accelerate_              ? "main-process-ip"
           : given("rdzv-endpoint") ? "rdzv-endpoint"
                                    : "master-addr";
  }
  const char* port_option() const { return accelerate_ ? "main-process-port" : "master-port"; }

  // Old releases know only the spelling with "_".
  void replace(const std::string& name, const auto& value) {
    removed_ += name + " ";
    added_.push_back(fmt::format("--{}={}", sgang::join(split(name, '-'), "_"), value));
  }
  void fill(const std::string& name, const auto& value) {
    if (!given(name)) replace(name, value);
  }

  // A manifest's job comes without the etcd that it names.
  void drop_missing_etcd() {
    const spec::LauncherOption* const backend = launcher_.option("rdzv-backend");
    if (!start_.context.supervised || backend == nullptr || !backend->value().starts_with("etcd") ||
        locate(launcher_.master) != Host::unknown) {
      return;
    }
    std::erase_if(start_.command.environment,
                  [](auto& entry) { return entry.first.starts_with("PET_RDZV_"); });
    start_.command.arguments =
        spec::with_options(start_.command.arguments, launcher_, "rdzv-* node-rank", {});
    launcher_ = spec::find_launcher(start_.command.arguments,
                                    launcher_setting(start_.context, start_.command.environment))
                    .value();
  }

  Company find_company() const {
    const LaunchContext& context = start_.context;
    if (context.once || context.alone || launcher_.standalone) return {};
    if (context.sharers() > 1)
      return launcher_.nodes == place_.size ? Company{place_.size, place_.rank} : Company{};
    // With a rendezvous of the user's, other steps may come and go within the range.
    const bool in_range = launcher_.least_nodes <= place_.nodes &&
                          place_.nodes <= launcher_.most_nodes &&
                          (context.supervised || launcher_.master.empty());
    const bool open = launcher_.nodes == 0 && launcher_.most_nodes == 0 && start_.expected;
    if (launcher_.nodes == place_.nodes || in_range || open)
      return {place_.nodes, place_.node_rank};
    return {};
  }

  void require_possible_counts() const {
    const LaunchContext& context = start_.context;
    const bool whole_job = context.supervised && start_.expected && !context.alone && !context.once;
    if (whole_job && launcher_.nodes == 1 && place_.nodes > 1 && !launcher_.standalone) {
      throw InputError(
          "{}'s {} is 1, and the job has {} nodes; make them agree, or give --standalone for a "
          "world on each",
          launcher_.name, launcher_.spelling(nodes_option()), place_.nodes);
    }
    const int nodes = std::max(launcher_.nodes, launcher_.most_nodes);
    if (launcher_.static_rendezvous && nodes != 0 && launcher_.node_rank >= nodes) {
      throw InputError("{}'s {} is {}, and its {} is {}", launcher_.name,
                       launcher_.spelling(rank_option()), *launcher_.node_rank,
                       launcher_.spelling(nodes_option()), nodes);
    }
  }

  void check_wiring(const Company& company) const {
    const std::string& master = launcher_.master;
    const std::string option = launcher_.spelling(master_option());
    const Host host = !master.empty()         ? locate(master)
                      : place_.node_rank == 0 ? Host::this_node
                                              : Host::elsewhere;
    if (host == Host::unknown)
      throw InputError("{}'s {} names {}, which is no host here", launcher_.name, option,
                       quote(master));
    if (host == Host::loopback && place_.node_rank != 0) {
      throw InputError("{}'s {} is {}, which is another host on each of the {} nodes; leave it out",
                       launcher_.name, option, quote(master), place_.nodes);
    }
    if (!launcher_.static_rendezvous) return;
    const int index = launcher_.node_rank.value_or(company.index);
    // The launcher of rank 0 serves the others, so it must be the one at the master's address.
    const bool serves = host != Host::elsewhere;
    const bool fits =
        index < company.size && (index == 0 ? serves : !serves || start_.context.sharers() > 1);
    if (fits) return;
    if (!launcher_.node_rank || *launcher_.node_rank == company.index) {
      throw InputError("{}'s {} is {}, which is not the first node; leave it out", launcher_.name,
                       option, quote(master));
    }
    throw InputError(
        "{}'s {} is {} on node {} of {}, so the nodes would wait for each other for ever; leave it "
        "out, or give it as a variable that each node expands, such as $SLURM_NODEID",
        launcher_.name, launcher_.spelling(rank_option()), index, place_.node_rank, place_.nodes);
  }

  void join(const Company& company) {
    if (launcher_.kind == spec::Launcher::Kind::deepspeed) {
      give_deepspeed_hosts(company);
    } else {
      replace(nodes_option(), company.size);
    }
    if (launcher_.static_rendezvous) fill(rank_option(), company.index);
    if (accelerate_) {
      fill("machine-rank", company.index);
      // Its default would log in to the other nodes.
      replace("deepspeed-multinode-launcher", "standard");
    }
    if (!launcher_.master.empty()) return;
    if (place_.master.port == 0) {
      throw InputError(
          "{} is not told where its nodes meet; give it {}, or give sgang run --framework pytorch",
          launcher_.name, launcher_.spelling(master_option()));
    }
    if (launcher_.static_rendezvous || accelerate_) {
      replace(accelerate_ ? "main-process-ip" : "master-addr", place_.master.address);
      fill(port_option(), place_.master.port);
    } else {
      replace("rdzv-endpoint", protocol::with_port(place_.master.address, place_.master.port));
    }
  }

  // It counts its nodes by the lines of a host file, and uses no name in it.
  void give_deepspeed_hosts(const Company& company) {
    if (!launcher_.hosts.empty()) return;
    std::string text;
    for (int node = 0; node < company.size; ++node)
      text += fmt::format("node{} slots={}\n", node, std::max(workers_on_node(start_), 1));
    const fs::path path = fs::path(start_.context.scratch) / ("hosts-" + random_hex(4));
    replace_file(path, text, Durability::cached);
    replace("hostfile", path.native());
  }

  // For launchers that are in other steps or jobs.
  void require_own_wiring() const {
    const LaunchContext& context = start_.context;
    const bool ours = context.supervised && (launcher_.master == place_.master.address ||
                                             locate(launcher_.master) != Host::elsewhere);
    const bool wired = launcher_.node_rank || !launcher_.master.empty() || given("config-file");
    const int nodes = std::max(launcher_.nodes, launcher_.least_nodes);
    if (launcher_.standalone) {
      throw InputError("{}'s --standalone is for one node, and {} is {}", launcher_.name,
                       launcher_.spelling(nodes_option()), nodes);
    }
    if (context.once && !context.alone) {
      throw InputError(
          "{} must start on each of its {} nodes, and the command runs on one; set launch: "
          "per-node",
          launcher_.name, nodes);
    }
    if (!wired || ours || (context.supervised && launcher_.master.empty())) {
      throw InputError("{}'s {} asks for {} nodes, and sgang has started {}; make them agree",
                       launcher_.name, launcher_.spelling(nodes_option()), nodes, place_.nodes);
    }
  }

  // Two jobs may share the node, and with it the default port.
  void stay_on_node() {
    if (launcher_.standalone || given(port_option()) || given(master_option())) return;
    if (launcher_.kind == spec::Launcher::Kind::torchrun) {
      if (launcher_.most_nodes != 0) replace("nnodes", 1);
      replace("rdzv-backend", "c10d");
      replace("rdzv-endpoint", "localhost:0");
    } else if (place_.master.port != 0 && place_.node_rank == 0) {
      replace(port_option(), place_.master.port);
    }
  }

  void add_count(const Company& company, int workers) {
    if (launcher_.kind == spec::Launcher::Kind::torchrun) fill("nproc-per-node", workers);
    if (accelerate_ && workers * company.size > 1) fill("num-processes", workers * company.size);
  }

  LauncherStart& start_;
  spec::Launcher& launcher_;
  const plan::Place& place_;
  bool accelerate_;
  std::string removed_;
  std::vector<std::string> added_;
};

}  // namespace

process::Command with_rendezvous(LauncherStart start) {
  Rendezvous(start).arrange();
  return start.command;
}

}  // namespace sgang::rank
