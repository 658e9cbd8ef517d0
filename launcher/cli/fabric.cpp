#include "base/error.h"
#include "base/json.h"
#include "comm/fabric/choice.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"

namespace sgang::cli {

int show_fabric(const FabricArguments& arguments, bool json) {
  const fs::path root = arguments.sysfs.empty() ? fabric::sysfs() : fs::path(arguments.sysfs);
  const fabric::Machine machine = fabric::discover(root);
  Json report{{"ports", Json::array()}, {"gpus", Json::array()}, {"ranks", Json::array()}};
  Table ports{{"PORT", "STATE", "GBIT/S", "LINK LAYER", "NUMA"}};
  for (const fabric::Port& port : machine.ports) {
    report["ports"].push_back({{"device", port.device},
                               {"port", port.number},
                               {"active", port.active},
                               {"gbps", port.gbps},
                               {"link_layer", port.link_layer},
                               {"numa_node", port.location.numa_node}});
    ports.push_back({port.name(), port.state, fmt::format("{:g}", port.gbps), port.link_layer,
                     std::to_string(port.location.numa_node)});
  }
  for (const fabric::Gpu& gpu : machine.gpus) {
    report["gpus"].push_back({{"index", report["gpus"].size()},
                              {"bus_id", gpu.bus_id},
                              {"numa_node", gpu.location.numa_node}});
  }

  const bool by_gpu = arguments.ranks == 0 && !machine.gpus.empty();
  Table ranks{{"RANK", "GPU", "PORT", "CPUS", "WHY"}};
  for (const fabric::Choice& choice :
       by_gpu ? fabric::choose_for_gpus(machine, arguments.fabric)
              : fabric::choose_for_ranks(machine, arguments.fabric, std::max(arguments.ranks, 1))) {
    const size_t rank = report["ranks"].size();
    const fabric::Port* const port = choice.port;
    const std::string cpus = fabric::format_cpu_list(choice.cpus);
    report["ranks"].push_back(
        {{"rank", rank},
         {"gpu", by_gpu ? Json(rank) : Json()},
         {"device", port != nullptr ? Json(port->device) : Json()},
         {"port", port != nullptr ? Json(port->number) : Json()},
         {"cpus", cpus},
         {"reason", choice.reason},
         {"environment", fabric::variables_for(machine, arguments.fabric, choice, "")}});
    ranks.push_back({std::to_string(rank), by_gpu ? machine.gpus[rank].bus_id : "-",
                     port != nullptr ? port->name() : "-", cpus.empty() ? "any" : cpus,
                     choice.reason});
  }
  if (json) {
    fmt::print("{}\n", dump_json(report, 2));
    return 0;
  }
  if (!machine.ports.empty()) {
    print_table(ports);
    fmt::print("\n");
  }
  print_table(ranks);
  return 0;
}

}  // namespace sgang::cli
