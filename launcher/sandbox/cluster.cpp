#include "launcher/sandbox/cluster.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "launcher/sandbox/namespaces.h"

namespace sgang::sandbox {
namespace {

constexpr std::string_view slurm_conf = R"(ClusterName=sandbox
SlurmctldHost=login
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={state}/munge.sock,cred_expire=5
StateSaveLocation={state}/slurmctld
SlurmctldPidFile={state}/slurmctld.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
SlurmdLogFile={state}/%n.log
TmpFS={state}/%n/tmp
PlugStackConfig={state}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-{nodes}] CPUs={cpus} RealMemory=16384{gres}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2
{extra}
)";

fs::path state(const std::string& name) { return fs::path(state_directory) / name; }
std::string node_name(int node) { return fmt::format("n{}", node); }
// Host 0 is the login host.
std::string address_of(int host) { return fmt::format("10.77.0.{}", host == 0 ? 1 : 10 + host); }

void write(const std::string& name, const std::string& text) {
  replace_file(state(name), text, Durability::cached);
}

// Slurm hands out, and names in CUDA_VISIBLE_DEVICES, whatever device files it is given. Returns
// what slurm.conf needs for them.
std::string write_gpus(const std::vector<std::string>& kinds) {
  std::string lines;
  std::vector<std::string> resources;
  int devices = 0;
  for (const std::string& kind : kinds) {
    const std::vector<std::string> parts = split(kind, ':');
    const auto count = to_number<int>(parts.back());
    if (parts.size() > 2 || !count || *count < 1 || *count > 64 || parts[0].empty() ||
        kind.find_first_of(" \t\n,=#") != std::string::npos) {
      throw InputError("--gpus must be a count up to 64, or as in a100:4, not {}", quote(kind));
    }
    resources.push_back("gpu:" + kind);
    for (int i = 0; i < *count; ++i) {
      const fs::path device = state(fmt::format("gpu{}", devices++));
      fs::create_symlink("/dev/null", device);
      lines += fmt::format("Name=gpu{} File={}\n", parts.size() > 1 ? " Type=" + parts[0] : "",
                           device.native());
    }
  }
  if (kinds.empty()) return "";
  write("gres.conf", lines);
  return " Gres=" + join(resources, ",") + "\nGresTypes=gpu";
}

// Returns the line that we ship for plugstack.conf, or nothing if the plugin is not installed. Its
// prefix is made of links, since that file cannot hold a path with a space.
std::string link_plugin() {
  if (!fs::exists(process::spank_plugin())) return "";
  const fs::path plugin = state("prefix/lib/sgang/spank_sgang.so");
  const fs::path command = state("prefix/bin/sgang");
  for (const fs::path& link : {plugin, command}) make_directories(link.parent_path());
  fs::create_symlink(process::spank_plugin(), plugin);
  fs::create_symlink(process::sgang_program(), command);
  return fmt::format("optional {}\n", plugin.native());
}

// The far end of the host's cable lands in the network of process 1, where the switch is. A fixed
// hardware address lets a node that comes back be reached at once.
std::string cable(int host) {
  return fmt::format(
      "link set lo up\n"
      "link add eth0 address 02:77:00:00:00:{0:02x} type veth peer name port{0} netns "
      "/proc/self/fd/3\n"
      "address add {1}/24 dev eth0\n"
      "link set eth0 up",
      host, address_of(host));
}
std::string plug(int host) { return fmt::format("link set port{} master switch up", host); }

void enter(const Fd& network) {
  if (::setns(network.get(), CLONE_NEWNET) != 0) throw_errno("cannot change network");
}

ino_t inode_of(const fs::path& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

// From a line such as "slurm-wlm 22.05.8".
int slurm_year() {
  const std::string said = process::capture({{require_program("slurmd", "slurmd"), "-V"}}).out;
  const std::string release = split(trim(said), ' ').back();
  const auto year = to_number<int>(release.substr(0, release.find('.')));
  if (!year) throw Error("cannot tell Slurm's release from `slurmd -V`: {}", quote(said));
  return *year;
}

std::string daemon_logs() {
  constexpr size_t tail = 600;
  std::string text;
  for (const char* name : {"munged.log", "slurmctld.log", "n1.out", "n1.log"}) {
    if (!fs::exists(state(name))) continue;
    const std::string log = read_file(state(name));
    text +=
        fmt::format("\n{}:\n{}", name, trim(log.substr(log.size() - std::min(tail, log.size()))));
  }
  return text;
}

}  // namespace

template <typename Condition>
void Cluster::wait_until(const Condition& holds) const {
  for (const auto deadline = Clock::now() + 60s; !holds(); std::this_thread::sleep_for(20ms)) {
    int status = 0;
    const bool died = ::waitpid(-1, &status, WNOHANG) > 0 && !process::Exit::from_wait(status).ok();
    if (died || Clock::now() > deadline) throw Error("Slurm did not start.{}", daemon_logs());
  }
}

Cluster::Cluster(const Options& options, const std::string& account)
    : options_(options), environment_(options.command.environment) {
  environment_["SLURM_CONF"] = state("slurm.conf");
  environment_["SGANG_SANDBOX"] = random_hex(8);
  environment_["PATH"] = process::sgang_program().parent_path().native() + ":" +
                         get_env("PATH").value_or("/usr/bin:/bin");
  cover("/run", options_.shared);
  cover("/dev/shm", options_.shared);
  write_files(account);
  // With ARP on, the switch would answer for the login host too, from a hardware address that
  // changes as nodes are plugged in.
  run_ip("link add switch arp off up type bridge\n" + cable(0) + "\n" + plug(0));

  start_daemon({require_program("munged", "munge"), "--foreground", "--force", "--key-file",
                state("munge.key"), "--socket", state("munge.sock"), "--pid-file",
                state("munged.pid"), "--seed-file", state("munge.seed")},
               "munged.log");
  wait_until([] { return fs::exists(state("munged.pid")); });
  start_daemon({require_program("slurmctld", "slurmctld"), "-D", "-c"}, "slurmctld.log");
  // A slurmd or a client that calls too early waits seconds before it tries again.
  wait_until([] {
    return read_file("/proc/net/tcp").find(":1AA1 00000000:0000 0A") != std::string::npos;
  });
  for (int node = 1; node <= options_.nodes; ++node) start_node(node);
  wait_until([&] {
    const auto said = process::capture({{require_program("sinfo", "slurm-client"), "--noheader",
                                         "--partition=main", "--format=%t %D"},
                                        {{"SLURM_CONF", state("slurm.conf")}}});
    return trim(said.out) == fmt::format("idle {}", options_.nodes);
  });
}

void Cluster::write_files(const std::string& account) const {
  make_directories(state("slurmctld"));
  std::string hosts = fmt::format("127.0.0.1 localhost\n::1 localhost\n{} login\n", address_of(0));
  for (int node = 1; node <= options_.nodes; ++node) {
    hosts += fmt::format("{} {}\n", address_of(node), node_name(node));
    make_directories(state(node_name(node)) / "tmp");
  }
  write("hosts", hosts);
  bind(state("hosts"), "/etc/hosts");
  // The user may be known only to a directory service, which is out of reach from here.
  write("passwd", account + "\n" + read_file("/etc/passwd"));
  bind(state("passwd"), "/etc/passwd");

  write("slurm.conf",
        fmt::format(slurm_conf, fmt::arg("user", split(account, ':').front()),
                    fmt::arg("state", state_directory), fmt::arg("nodes", options_.nodes),
                    fmt::arg("cpus", options_.cpus), fmt::arg("gres", write_gpus(options_.gpus)),
                    fmt::arg("extra", join(options_.conf, "\n"))));
  // Otherwise slurmd looks for a cgroup file system, and stops when it finds none. Before 21.08 it
  // does not look, and the key is an error.
  if (slurm_year() > 20) write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
  write("plugstack.conf", link_plugin());
  write_fully(open_file(state("munge.key"), O_WRONLY | O_CREAT, 0400).get(), random_hex(64));
}

void Cluster::start_daemon(std::vector<std::string> arguments, const std::string& log) const {
  const Fd nothing = open_file("/dev/null", O_RDONLY);
  const Fd output = open_file(state(log), O_WRONLY | O_CREAT | O_APPEND);
  process::spawn({.arguments = std::move(arguments),
                  .environment = {{"SLURM_CONF", state("slurm.conf")}, {"PATH", "/usr/bin:/bin"}},
                  .directory = state_directory,
                  .descriptors = {{0, nothing.get()}, {1, output.get()}, {2, output.get()}},
                  .own_group = true});
}

// In a child, which leaves its slurmd to process 1 and stays until its network has been taken hold
// of.
void Cluster::become_node(int node) const {
  try {
    const Fd login = open_file("/proc/self/ns/net", O_RDONLY);
    become_host(node_name(node));
    cover("/tmp", options_.shared);
    cover("/dev/shm", options_.shared);
    if (const auto tmpdir = get_env("TMPDIR"); tmpdir && tmpdir->starts_with("/tmp/")) {
      make_directories(*tmpdir);
    }
    run_ip(cable(node));
    const Fd own = open_file("/proc/self/ns/net", O_RDONLY);
    enter(login);
    run_ip(plug(node));
    enter(own);
    start_daemon({require_program("slurmd", "slurmd"), "-D", "-c", "-N", node_name(node)},
                 node_name(node) + ".out");
    ::raise(SIGSTOP);
  } catch (const std::exception& error) {
    log_line(error.what());
  }
  ::_exit(exit_failure);
}

void Cluster::start_node(int node) {
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start {}", node_name(node));
  if (child == 0) become_node(node);
  int status = 0;
  ::waitpid(child, &status, WUNTRACED);
  if (!WIFSTOPPED(status)) throw Error("cannot start {}", node_name(node));
  networks_[node] = open_file(fmt::format("/proc/{}/ns/net", child), O_RDONLY);
  ::kill(child, SIGKILL);
  process::wait_for(child);
}

// As in a power cut: the cable goes first, so that no peer is told.
void Cluster::kill_node(int node) {
  const ino_t network = inode_of(fmt::format("/proc/self/fd/{}", networks_.at(node).get()));
  run_ip(fmt::format("link set port{} nomaster", node));
  const auto processes = [&] {
    std::vector<pid_t> pids;
    for (const std::string& name : list_directory("/proc")) {
      const auto pid = to_number<pid_t>(name);
      if (pid && inode_of(fs::path("/proc") / name / "ns/net") == network) pids.push_back(*pid);
    }
    std::ranges::sort(pids, std::greater());
    return pids;
  };
  // None may see another die and write that down. So all are stopped first, and children are killed
  // before their parents, whose death would wake them.
  for (std::vector<pid_t> pids; !(pids = processes()).empty();) {
    for (const int signal : {SIGSTOP, SIGKILL}) {
      for (const pid_t pid : pids) ::kill(pid, signal);
    }
  }
  run_ip(fmt::format("link delete port{}", node));
  networks_.erase(node);
}

void Cluster::control(const std::string& action, const std::string& node) {
  const int number = node.starts_with('n') ? to_number<int>(node.substr(1)).value_or(0) : 0;
  if (number < 1 || number > options_.nodes) {
    throw InputError("there is no node {}; they are n1 to n{}", quote(node), options_.nodes);
  }
  const bool up = networks_.contains(number);
  if (up == (action == "start")) throw InputError("{} is {}", node, up ? "up already" : "down");
  if (action == "start") start_node(number);
  if (action == "kill") kill_node(number);
  if (action == "cut") run_ip(fmt::format("link set port{} nomaster", number));
  if (action == "mend") run_ip(plug(number));
  if (action == "slow")
    run_ip(fmt::format("qdisc replace dev port{} root tbf rate 200mbit burst 256k latency 200ms",
                       number),
           "tc");
}

void Cluster::cancel_jobs() const {
  const process::Environment plain{{"SLURM_CONF", state("slurm.conf")},
                                   {"PATH", environment_.at("PATH")}};
  // Our own commands, and not Slurm, which would count a job on a dead node.
  const auto supervisors_run = [] {
    for (const std::string& name : list_directory("/proc")) {
      std::error_code ignored;
      if (to_number<pid_t>(name) > 1 &&
          fs::read_symlink(fs::path("/proc") / name / "exe", ignored) == process::sgang_program()) {
        return true;
      }
    }
    return false;
  };
  if (!supervisors_run()) return;
  // 20.11 has no --me.
  process::spawn({{"scancel", "--quiet", fmt::format("--user={}", ::geteuid())}, plain});
  for (const auto deadline = Clock::now() + 3s; supervisors_run() && Clock::now() < deadline;) {
    std::this_thread::sleep_for(20ms);
  }
}

}  // namespace sgang::sandbox
