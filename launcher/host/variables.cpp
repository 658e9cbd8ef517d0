#include "launcher/host/variables.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/text.h"
#include "comm/fabric/choice.h"
#include "comm/protocol/sockets.h"
#include "launcher/plan/gpus.h"

namespace sgang::host {
namespace {

// NCCL and gloo have no such setting.
void add_port_range(const spec::JobSpec& job, std::map<std::string, std::string>& variables) {
  // UCX warns of a setting for a transport that it does not use.
  if (job.ports.any() || (job.fabric != spec::Fabric::automatic && job.fabric != spec::Fabric::tcp))
    return;
  variables["UCX_TCP_PORT_RANGE"] = job.ports.text();
  variables["OMPI_MCA_btl_tcp_port_min_v4"] = std::to_string(job.ports.first);
  variables["OMPI_MCA_btl_tcp_port_range_v4"] = std::to_string(job.ports.size());
}

// The environment would override them.
void keep_configured(std::map<std::string, std::string>& variables,
                     const plan::Environment& environment) {
  const std::string home = spec::value_of(environment, "HOME");
  for (const std::string& path : {std::string("/etc/nccl.conf"), home + "/.nccl.conf",
                                  spec::value_of(environment, "NCCL_CONF_FILE"),
                                  std::string("/etc/ucx/ucx.conf"), home + "/ucx.conf"}) {
    if (::access(path.c_str(), R_OK) != 0) continue;
    for (const std::string& line : split(read_file(path), '\n'))
      variables.erase(std::string(trim(split(line, '=').front())));
  }
}

// Only where Slurm has left the node's tasks to share their CPUs, and the rank loses none by it.
void bind(pid_t pid, const std::vector<int>& near, int wanted, int sharers, int local_size) {
  cpu_set_t allowed;
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  if (::sched_getaffinity(pid, sizeof allowed, &allowed) != 0) return;
  for (const int cpu : near) {
    if (cpu < CPU_SETSIZE && CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &chosen);
  }
  if (wanted > 0 && CPU_COUNT(&chosen) >= wanted * sharers &&
      CPU_COUNT(&allowed) >= wanted * local_size) {
    ::sched_setaffinity(pid, sizeof chosen, &chosen);
  }
}

}  // namespace

void join_fabric(const spec::JobSpec& job, const plan::Place& place, pid_t pid,
                 const plan::Environment& slurms, plan::Environment& environment) {
  if (job.fabric == spec::Fabric::none) return;
  const std::string wanted(enum_name(job.fabric));
  const std::string copy = spec::value_of(environment, "SGANG_SYSFS");
  if (!copy.empty() && !fs::is_directory(copy))
    throw InputError("SGANG_SYSFS: there is no directory {}", copy);
  const fabric::Machine machine = fabric::discover(copy.empty() ? "/sys" : copy);
  const auto gpu = plan::gpu_on_the_node(slurms, environment);
  fabric::Choice choice =
      gpu && *gpu < machine.gpus.size()
          ? fabric::choose_for_gpus(machine, wanted)[*gpu]
          : fabric::choose_for_ranks(machine, wanted, place.local_size).at(place.local_rank);
  if (choice.port == nullptr && job.fabric != spec::Fabric::automatic &&
      job.fabric != spec::Fabric::tcp) {
    throw InputError("the job has fabric: {}, and {} has no such port that sgang can use ({})",
                     job.fabric, node_name(), choice.reason);
  }
  auto variables =
      fabric::variables_for(machine, wanted, choice, protocol::interface_of(place.address));
  add_port_range(job, variables);
  // A launcher's ranks would all inherit the first one's port.
  const bool holds_launcher = job.per_node || job.once;
  if (holds_launcher) {
    variables.erase("UCX_NET_DEVICES");
    variables.erase("OMPI_MCA_btl_openib_if_include");
  }
  const spec::Role& role = *plan::replica_at(job, place.rank).role;
  for (const auto& [name, value] : job.env_of(role)) variables.erase(name);
  keep_configured(variables, environment);
  environment.merge(variables);

  if (!holds_launcher && role.gpus.count <= 1 &&
      spec::find_option(job.srun, "cpu-bind") == nullptr &&
      spec::value_of(environment, "SLURM_CPU_BIND_TYPE") != "none") {
    const size_t seen = split(spec::value_of(environment, "CUDA_VISIBLE_DEVICES"), ',').size();
    const size_t sharers = gpu && role.gpus.count == 0 ? divide_up(place.local_size, seen) : 1;
    bind(pid, choice.cpus, plan::cpus_of(job, role, place, environment), static_cast<int>(sharers),
         place.local_size);
  }
}

void add_directories(const spec::JobSpec& job, const Scratch& scratch,
                     plan::Environment& environment) {
  environment["SGANG_TMPDIR"] = scratch.tmpdir();
  if (job.framework == spec::Framework::none) return;
  // By default these are in the home directory, where the nodes' compilers trip over each other.
  const fs::path caches = cache_directory();
  for (const auto& [name, directory] : {std::pair("TRITON_CACHE_DIR", "triton"),
                                        {"TORCHINDUCTOR_CACHE_DIR", "inductor"},
                                        {"TORCH_EXTENSIONS_DIR", "torch-extensions"},
                                        {"CUDA_CACHE_PATH", "cuda"}}) {
    environment.try_emplace(name, caches / directory);
  }
}

void raise_memlock() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_MEMLOCK, &limit);
}

}  // namespace sgang::host
