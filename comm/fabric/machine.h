#pragma once

// A node's ports and GPUs, as sysfs describes them. Whatever is missing there is left unknown.

#include <optional>

#include "base/file.h"

namespace sgang::fabric {

// Where a device is plugged in.
struct Location {
  std::vector<std::string> pci_path;  // from the root complex down
  int numa_node = -1;
  std::vector<int> cpus;  // those near it, with the threads of a core together
};

struct Port {
  std::string device;
  int number = 1;
  bool active = false;
  double gbps = 0;
  std::string link_layer;  // "InfiniBand", or "Ethernet" for RoCE
  Location location;
  std::string state;  // "ACTIVE", "DOWN", "INIT"

  // "mlx5_0:1", as UCX, NCCL and Open MPI all write it.
  std::string name() const;
  // Omni-Path, EFA and others appear among these too, and have settings of their own.
  bool known() const;
  bool bonded() const { return device.find("bond") != std::string::npos; }
};

struct Gpu {
  std::string bus_id;
  Location location;
};

struct Machine {
  std::vector<Port> ports;
  std::vector<Gpu> gpus;  // NVIDIA's, in the order of the bus
};

// $SGANG_SYSFS, or /sys.
fs::path sysfs();
Machine discover(const fs::path& root);

// What to tell of a failure to register memory for RDMA, or empty if this process has no limit.
std::string memlock_advice();

// "0-3,8"
std::vector<int> parse_cpu_list(std::string_view text);
std::string format_cpu_list(std::vector<int> cpus);

}  // namespace sgang::fabric
