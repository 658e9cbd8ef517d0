#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sgang::slurm {

struct Gpus {
  int count = 0;
  std::vector<std::string> types;
};
// From a list of generic resources, such as "gpu:a100:4(S:0,1),mps:400".
Gpus gpus_in(std::string_view resources);

struct Node {
  std::string name;
  std::vector<std::string> partitions;
  std::string state;
  int cpus = 0;
  int cpus_allocated = 0;
  uint64_t memory_mib = 0;
  uint64_t memory_allocated_mib = 0;
  Gpus gpus;
  int gpus_allocated = 0;
};
// One request. Throws Refusal.
std::vector<Node> query_nodes();
// Whether any node has. Throws Refusal.
bool has_gpus();

}  // namespace sgang::slurm
