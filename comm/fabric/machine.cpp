#include "comm/fabric/machine.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace sgang::fabric {
namespace {

// Some of these files exist and cannot be read.
std::string attribute(const fs::path& path) {
  try {
    return std::string(trim(read_file(path, 4096)));
  } catch (const Error&) {
    return "";
  }
}

// With mlx5_2 before mlx5_10.
std::vector<std::string> entries_of(const fs::path& directory) {
  std::error_code ignored;
  if (!fs::is_directory(directory, ignored) || ::access(directory.c_str(), R_OK) != 0) return {};
  std::vector<std::string> names = list_directory(directory);
  std::ranges::sort(
      names, [](const auto& a, const auto& b) { return ::strverscmp(a.c_str(), b.c_str()) < 0; });
  return names;
}

Location locate(const fs::path& root, const fs::path& device) {
  Location location{.numa_node = to_number<int>(attribute(device / "numa_node")).value_or(-1)};
  std::error_code ignored;
  for (const fs::path& part :
       fs::canonical(device, ignored).lexically_relative(fs::canonical(root, ignored))) {
    if (part.native().starts_with("pci") && part.native().find(':') != std::string::npos) {
      location.pci_path = {part};
    } else if (!location.pci_path.empty()) {
      location.pci_path.push_back(part);
    }
  }
  std::string near = attribute(device / "local_cpulist");
  if (near.empty())
    near = attribute(root / fmt::format("devices/system/node/node{}/cpulist", location.numa_node));
  std::vector<std::pair<int, int>> by_core;
  for (const int cpu : parse_cpu_list(near)) {
    const auto threads = parse_cpu_list(attribute(
        root / fmt::format("devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)));
    by_core.emplace_back(threads.empty() ? cpu : threads.front(), cpu);
  }
  std::ranges::sort(by_core);
  for (const auto& [core, cpu] : by_core) location.cpus.push_back(cpu);
  return location;
}

}  // namespace

std::string Port::name() const { return fmt::format("{}:{}", device, number); }

bool Port::known() const {
  const auto others = {"hfi1",  "opa", "qib", "efa",  "rdmap", "cxi",
                       "usnic", "rxe", "siw", "cxgb", "iw"};
  return (link_layer == "InfiniBand" || link_layer == "Ethernet") &&
         std::ranges::none_of(others, [&](const char* name) { return device.starts_with(name); });
}

fs::path sysfs() { return get_env("SGANG_SYSFS").value_or("/sys"); }

Machine discover(const fs::path& root) {
  Machine machine;
  for (const std::string& name : entries_of(root / "class/infiniband")) {
    const fs::path device = root / "class/infiniband" / name;
    const Location location = locate(root, device / "device");
    for (const std::string& entry : entries_of(device / "ports")) {
      const fs::path port = device / "ports" / entry;
      const auto number = to_number<int>(entry);
      if (!number) continue;
      // "4: ACTIVE", "100 Gb/sec (4X EDR)"
      const double gbps =
          to_number<double>(split(attribute(port / "rate"), ' ').front()).value_or(0);
      machine.ports.push_back({name, *number, attribute(port / "state").starts_with("4:"),
                               gbps > 0 && gbps < 1e6 ? gbps : 0, attribute(port / "link_layer"),
                               location, split(attribute(port / "state"), ' ').back()});
    }
  }
  std::vector<std::string> bus = entries_of(root / "bus/pci/devices");
  std::ranges::sort(bus);
  for (const std::string& id : bus) {
    const fs::path device = root / "bus/pci/devices" / id;
    // Its switches and sound devices are of other classes.
    if (attribute(device / "vendor") == "0x10de" &&
        attribute(device / "class").starts_with("0x03")) {
      machine.gpus.push_back({id, locate(root, device)});
    }
  }
  return machine;
}

std::string memlock_advice() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  return fmt::format(
      "the memlock limit (ulimit -l) is {} KiB, which is too low for RDMA; have an admin set "
      "LimitMEMLOCK=infinity for slurmd, or use fabric: tcp",
      limit.rlim_cur >> 10);
}

std::vector<int> parse_cpu_list(std::string_view text) {
  constexpr int most_cpus = 8192;
  std::vector<int> cpus;
  for (const std::string& part : split(text, ',')) {
    const std::vector<std::string> ends = split(part, '-');
    const auto first = to_number<int>(ends.front());
    const auto last = to_number<int>(ends.back());
    if (!first || !last || *last >= most_cpus || cpus.size() > most_cpus) return {};
    for (int cpu = *first; cpu <= *last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

std::string format_cpu_list(std::vector<int> cpus) {
  std::ranges::sort(cpus);
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(cpus[first])
                                 : fmt::format("{}-{}", cpus[first], cpus[last]));
  }
  return join(runs, ",");
}

}  // namespace sgang::fabric
