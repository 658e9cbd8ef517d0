#include "launcher/plan/place.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/sockets.h"

namespace sgang::plan {

std::vector<int> expand_counts(std::string_view compressed) {
  constexpr size_t most_nodes = 1'000'000;
  std::vector<int> counts;
  for (const std::string& part : split(compressed, ',')) {
    const size_t open = part.find("(x");
    const auto count = to_number<int>(part.substr(0, open));
    const auto times = open == std::string::npos
                           ? 1
                           : to_number<size_t>(part.substr(open + 2, part.size() - open - 3));
    if (!count || !times || *times > most_nodes - counts.size()) return {};
    counts.insert(counts.end(), *times, *count);
  }
  return counts;
}

Place place_from_slurm(const spec::Environment& environment) {
  const auto number = [&](const char* name, int otherwise) {
    return to_number<int>(spec::value_of(environment, name)).value_or(otherwise);
  };
  Place place{.rank = number("SLURM_PROCID", 0),
              .size = number("SLURM_STEP_NUM_TASKS", 1),
              .local_rank = number("SLURM_LOCALID", 0),
              .node_rank = number("SLURM_NODEID", 0),
              .nodes = number("SLURM_STEP_NUM_NODES", 1),
              .restarts = number("SLURM_RESTART_COUNT", 0)};
  const auto counts = expand_counts(spec::value_of(environment, "SLURM_STEP_TASKS_PER_NODE"));
  if (std::cmp_less(place.node_rank, counts.size())) place.local_size = counts[place.node_rank];
  // In a heterogeneous step the counts go by the nodes' names, and the node's number by component.
  if (const std::string own = spec::value_of(environment, "SLURM_GTIDS"); !own.empty())
    place.local_size = static_cast<int>(split(own, ',').size());
  place.even = std::ranges::count(counts, place.local_size) == std::ssize(counts);
  return place;
}

Place complete_place(Place given, const spec::Environment& environment) {
  if (given.on_node_known) return given;
  const Place step = place_from_slurm(environment);
  given.local_rank = step.local_rank;
  given.local_size = step.local_size;
  given.node_rank = step.node_rank;
  given.nodes = step.nodes;
  given.even = step.even;
  given.on_node_known = true;
  return given;
}

Place place_from_pmix(const spec::Environment& environment) {
  const auto number = [&](const char* name) {
    return to_number<int>(spec::value_of(environment, name));
  };
  Place place = place_from_slurm(environment);
  const auto rank = number("PMIX_RANK");
  if (!rank && place.size > 1) {
    throw InputError("the ranks cannot find each other without PMIx; pass --mpi=pmix to srun");
  }
  // Whoever started the ranks has decided how many there are.
  place.rank = rank.value_or(0);
  if (const auto size = number("OMPI_COMM_WORLD_SIZE"); size && rank) {
    place.size = *size;
    place.local_rank = number("OMPI_COMM_WORLD_LOCAL_RANK").value_or(0);
    place.local_size = number("OMPI_COMM_WORLD_LOCAL_SIZE").value_or(place.local_rank + 1);
  }
  return place;
}

protocol::Endpoint as_seen_by_others(protocol::Endpoint endpoint, const std::string& host_address) {
  if (protocol::is_loopback(endpoint.address) && !host_address.empty())
    endpoint.address = host_address;
  return endpoint;
}

Placement::Placement(std::vector<protocol::Endpoint> endpoints, const std::string& host_address)
    : endpoints_(std::move(endpoints)) {
  std::map<std::string, int> node_ranks;
  std::vector<int> on_node;
  std::vector<int> with_local_rank;
  for (protocol::Endpoint& endpoint : endpoints_) {
    endpoint = as_seen_by_others(std::move(endpoint), host_address);
    const int node = node_ranks.try_emplace(endpoint.node, node_ranks.size()).first->second;
    on_node.resize(node_ranks.size());
    const int local = on_node[node]++;
    with_local_rank.resize(std::max<size_t>(with_local_rank.size(), local + 1));
    places_.push_back({.rank = static_cast<int>(places_.size()),
                       .size = static_cast<int>(endpoints_.size()),
                       .local_rank = local,
                       .node_rank = node,
                       .cross_rank = with_local_rank[local]++,
                       .address = endpoint.address});
  }
  for (Place& place : places_) {
    place.nodes = static_cast<int>(on_node.size());
    place.local_size = on_node[place.node_rank];
    place.cross_size = with_local_rank[place.local_rank];
    place.even = with_local_rank.back() == place.nodes;
  }
}

Place Placement::place(int rank, bool with_peers) const {
  Place place = places_.at(rank);
  place.master = endpoints_.front();
  if (with_peers) place.peers = endpoints_;
  return place;
}

}  // namespace sgang::plan
