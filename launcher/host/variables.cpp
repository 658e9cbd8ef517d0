#include "launcher/host/variables.h"

#include <sys/resource.h>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"

namespace sgang::host {
namespace {

bool has_active_port(const fs::path& sysfs, std::string_view link_layer) {
  const fs::path devices = sysfs / "class/infiniband";
  for (const std::string& device : list_directory(devices)) {
    for (const std::string& number : list_directory(devices / device / "ports")) {
      const fs::path port = devices / device / "ports" / number;
      if (fs::exists(port / "state") && fs::exists(port / "link_layer") &&
          read_file(port / "state").starts_with("4:") &&
          trim(read_file(port / "link_layer")) == link_layer) {
        return true;
      }
    }
  }
  return false;
}

void add_fabric(const std::string& fabric, const plan::Place& place, const fs::path& sysfs,
                plan::Environment& environment) {
  if (fabric == "none") return;
  // gloo would otherwise publish whatever the host's name resolves to, which is often loopback.
  if (const std::string interface = protocol::interface_of(place.address); !interface.empty()) {
    environment.try_emplace("GLOO_SOCKET_IFNAME", interface);
  }
  if (fabric == "tcp") {
    environment.try_emplace("NCCL_NET", "Socket");
    if (!list_directory(sysfs / "class/infiniband").empty())
      environment.try_emplace("UCX_TLS", "^ib");
  } else if (fabric != "auto") {
    if (!has_active_port(sysfs, fabric == "roce" ? "Ethernet" : "InfiniBand")) {
      throw InputError("the job has fabric: {}, and {} has no such port that is active", fabric,
                       node_name());
    }
    environment.try_emplace("NCCL_NET", "IB");
    environment.try_emplace("UCX_TLS", "^tcp");
  }
}

}  // namespace

void add_variables(const spec::JobSpec& job, const plan::Place& place, const Scratch& scratch,
                   plan::Environment& environment, const fs::path& sysfs) {
  environment["SGANG_TMPDIR"] = scratch.tmpdir();
  add_fabric(job.fabric, place, sysfs, environment);
  if (job.framework.empty()) return;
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
