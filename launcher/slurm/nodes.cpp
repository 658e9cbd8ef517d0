#include "launcher/slurm/nodes.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "launcher/slurm/client.h"

namespace sgang::slurm {

Gpus gpus_in(std::string_view resources) {
  // What is in parentheses may hold commas and colons of its own.
  std::string plain;
  int depth = 0;
  for (const char c : resources) {
    if (c == '(') ++depth;
    if (depth == 0) plain += c;
    if (c == ')' && depth > 0) --depth;
  }
  Gpus gpus;
  for (const std::string& resource : split(plain, ',')) {
    std::vector<std::string> parts = split(trim(resource), ':');
    std::erase(parts, "no_consume");
    if (parts.empty() || parts[0] != "gpu") continue;
    const auto count = to_number<uint16_t>(parts.back());
    gpus.count += count.value_or(1);
    if (parts.size() > (count ? 2 : 1) && !parts[1].empty()) gpus.types.push_back(parts[1]);
  }
  return gpus;
}

std::vector<Node> query_nodes() {
  const std::string out = run({{"sinfo", "--noheader", "--Node",
                                "--Format=NodeList:0|,PartitionName:0|,StateLong:0|,CPUsState:0|,"
                                "Memory:0|,AllocMem:0|,Gres:0|,GresUsed:0"}});
  std::vector<Node> nodes;
  std::map<std::string, size_t> places;
  // A line for each partition that a node is in.
  for (const std::string& line : split(out, '\n')) {
    const std::vector<std::string> fields = split(line, '|');
    if (fields.size() != 8) continue;
    const auto [place, fresh] = places.try_emplace(fields[0], nodes.size());
    if (fresh) {
      const std::vector<std::string> cpus = split(fields[3], '/');
      nodes.push_back({.name = fields[0],
                       .state = fields[2],
                       .cpus = to_number<int>(cpus.back()).value_or(0),
                       .cpus_allocated = to_number<int>(cpus.front()).value_or(0),
                       .memory_mib = to_number<uint64_t>(fields[4]).value_or(0),
                       .memory_allocated_mib = to_number<uint64_t>(fields[5]).value_or(0),
                       .gpus = gpus_in(fields[6]),
                       .gpus_allocated = gpus_in(fields[7]).count});
    }
    nodes[place->second].partitions.push_back(fields[1]);
  }
  for (Node& node : nodes) std::ranges::sort(node.partitions);
  return nodes;
}

bool has_gpus() {
  return std::ranges::any_of(query_nodes(), [](const Node& node) { return node.gpus.count > 0; });
}

}  // namespace sgang::slurm
