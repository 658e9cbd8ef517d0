#pragma once

// Which port and CPUs a rank should use, and the variables that tell its libraries. Pure.

#include <map>

#include "comm/fabric/machine.h"

namespace sgang::fabric {

struct Choice {
  const Port* port = nullptr;
  std::vector<int> cpus;
  std::string reason;
};

// The ports that ranks may use. `fabric` is the job's: auto, infiniband, roce, tcp or none.
std::vector<const Port*> usable_ports(const Machine& machine, const std::string& fabric);

// One for each of the machine's GPUs, so that ranks need not know of each other, even across jobs.
std::vector<Choice> choose_for_gpus(const Machine& machine, const std::string& fabric);
// For so many ranks that have none.
std::vector<Choice> choose_for_ranks(const Machine& machine, const std::string& fabric, int ranks);

// `interface` is one on which the rank's peers reach it over TCP, or empty if none is known.
std::map<std::string, std::string> variables_for(const Machine& machine, const std::string& fabric,
                                                 const Choice& choice,
                                                 const std::string& interface);

}  // namespace sgang::fabric
