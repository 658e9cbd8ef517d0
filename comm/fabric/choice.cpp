#include "comm/fabric/choice.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/memory.h"
#include "base/text.h"

namespace sgang::fabric {
namespace {

// Traffic that stays under one PCI switch never reaches a processor.
enum class Nearness : uint8_t { anywhere, numa_node, root_complex, pci_switch };

// Then how much of the way down they share.
std::pair<Nearness, size_t> nearness(const Location& a, const Location& b) {
  const auto shared =
      static_cast<size_t>(std::ranges::mismatch(a.pci_path, b.pci_path).in1 - a.pci_path.begin());
  if (shared > 0) return {shared > 1 ? Nearness::pci_switch : Nearness::root_complex, shared};
  return {a.numa_node >= 0 && a.numa_node == b.numa_node ? Nearness::numa_node : Nearness::anywhere,
          0};
}

std::string why_no_port(const Machine& machine, const std::string& fabric) {
  if (fabric == "tcp" || fabric == "none") return "the job has fabric: " + fabric;
  if (machine.ports.empty()) return "the node has no InfiniBand or RoCE port";
  if (std::ranges::none_of(machine.ports, &Port::known)) {
    return fmt::format("sgang does not know {}, so leaves it to the libraries under fabric: auto",
                       machine.ports[0].device);
  }
  return fmt::format("no {} is active", fabric == "auto" ? "port" : fabric + " port");
}

// Those that are near the same CPUs divide them.
void divide_cpus(std::vector<Choice>& choices) {
  std::map<std::vector<int>, std::vector<Choice*>> sharers;
  for (Choice& choice : choices) sharers[choice.cpus].push_back(&choice);
  for (const auto& [cpus, group] : sharers) {
    for (size_t i = 0; i < group.size() && cpus.size() >= group.size(); ++i) {
      const auto [first, count] = share_of(cpus.size(), group.size(), i);
      const std::span<const int> own = std::span(cpus).subspan(first, count);
      group[i]->cpus.assign(own.begin(), own.end());
    }
  }
}

}  // namespace

std::vector<const Port*> usable_ports(const Machine& machine, const std::string& fabric) {
  // From the kind that is likeliest to be meant for training: InfiniBand, not bonded, and fast.
  std::map<std::tuple<bool, bool, double>, std::vector<const Port*>> kinds;
  for (const Port& port : machine.ports) {
    const bool roce = port.link_layer == "Ethernet";
    if (!port.active || !port.known() ||
        (fabric != "auto" && fabric != (roce ? "roce" : "infiniband")))
      continue;
    kinds[{roce, port.bonded(), -port.gbps}].push_back(&port);
  }
  // The others serve storage or management. By distance alone, one of them might be the nearest.
  const auto total = [](const std::vector<const Port*>& ports) {
    return ports[0]->gbps * static_cast<double>(ports.size());
  };
  std::vector<const Port*> best;
  for (const auto& [kind, ports] : kinds) {
    if (best.empty() || total(ports) > 2 * total(best)) best = ports;
  }
  return best;
}

std::vector<Choice> choose_for_gpus(const Machine& machine, const std::string& fabric) {
  constexpr std::array where{"on another NUMA node, or at an unknown distance from",
                             "on the NUMA node of", "under the root complex of",
                             "under the PCI switch of"};
  const std::vector<const Port*> ports = usable_ports(machine, fabric);
  std::vector<Choice> choices(machine.gpus.size());
  const auto nearest = [&](size_t gpu, std::map<const Port*, int>& users) {
    return std::ranges::max(ports, {}, [&](const Port* port) {
      return std::pair(nearness(machine.gpus[gpu].location, port->location), -users[port]);
    });
  };
  // Those with a port of their own first, so that one whose port is down takes a least used one.
  std::vector<std::pair<Nearness, size_t>> order;
  std::map<const Port*, int> users;
  for (size_t gpu = 0; gpu < choices.size(); ++gpu) {
    choices[gpu] = {.cpus = machine.gpus[gpu].location.cpus,
                    .reason = why_no_port(machine, fabric)};
    if (ports.empty()) continue;
    order.emplace_back(nearness(machine.gpus[gpu].location, nearest(gpu, users)->location).first,
                       gpu);
  }
  std::ranges::sort(order, [](auto a, auto b) {
    return std::tie(b.first, a.second) < std::tie(a.first, b.second);
  });
  for (const auto& [how_near, gpu] : order) {
    const Port* const port = choices[gpu].port = nearest(gpu, users);
    ++users[port];
    choices[gpu].reason =
        fmt::format("{:g} Gb/s, {} GPU {}", port->gbps, where[static_cast<size_t>(how_near)], gpu);
  }
  divide_cpus(choices);
  return choices;
}

std::vector<Choice> choose_for_ranks(const Machine& machine, const std::string& fabric, int ranks) {
  const std::vector<const Port*> ports = usable_ports(machine, fabric);
  std::vector<Choice> choices(ranks, {.reason = why_no_port(machine, fabric)});
  for (size_t rank = 0; rank < choices.size() && !ports.empty(); ++rank) {
    const Port* const port = ports[rank * ports.size() / choices.size()];
    choices[rank] = {port, port->location.cpus,
                     fmt::format("{:g} Gb/s; the ranks are spread over {}", port->gbps,
                                 counted(ports.size(), "port"))};
  }
  // With every port on one side of the machine, binding would leave the other side idle.
  const bool one_sided = std::ranges::all_of(
      ports, [&](const Port* port) { return port->location.cpus == ports[0]->location.cpus; });
  for (Choice& choice : choices) {
    if (one_sided || choices.size() < ports.size()) choice.cpus.clear();
  }
  divide_cpus(choices);
  return choices;
}

std::map<std::string, std::string> variables_for(const Machine& machine, const std::string& fabric,
                                                 const Choice& choice,
                                                 const std::string& interface) {
  std::map<std::string, std::string> variables;
  if (fabric == "none") return variables;
  // gloo would otherwise publish whatever the host's name resolves to, which is often loopback.
  if (!interface.empty()) variables["GLOO_SOCKET_IFNAME"] = interface;
  if (fabric == "tcp") {
    variables["NCCL_NET"] = "Socket";
    if (!interface.empty())
      variables.insert({{"UCX_NET_DEVICES", interface}, {"NCCL_SOCKET_IFNAME", "=" + interface}});
    // What is left out, and not what is kept, so that CUDA's transports stay.
    if (!machine.ports.empty())
      variables.insert({{"UCX_TLS", "^ib"}, {"OMPI_MCA_btl", "^openib,ofi"}});
  }
  if (choice.port == nullptr) return variables;

  // NCCL pairs GPUs and ports itself, and uses them all. Without "=" mlx5_1 would take mlx5_10 too.
  std::vector<std::string> all;
  for (const Port* port : usable_ports(machine, fabric)) all.push_back(port->name());
  variables["NCCL_IB_HCA"] = "=" + join(all, ",");
  variables["OMPI_MCA_btl_openib_if_include"] = choice.port->name();
  if (fabric != "auto") {
    variables.insert({{"UCX_NET_DEVICES", choice.port->name()},
                      {"UCX_TLS", "^tcp"},
                      {"NCCL_NET", "IB"},
                      {"OMPI_MCA_pml", "ucx"},
                      {"OMPI_MCA_btl", "^tcp,openib,ofi,uct"}});
  } else if (!interface.empty()) {
    // With the interface, UCX can still fall back.
    variables["UCX_NET_DEVICES"] = choice.port->name() + "," + interface;
  }
  return variables;
}

}  // namespace sgang::fabric
