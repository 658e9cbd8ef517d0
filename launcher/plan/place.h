#pragma once

// A task's place among the others of its step. Nothing here does I/O.

#include "comm/protocol/messages.h"
#include "launcher/job/expand.h"

namespace sgang::plan {

using protocol::Place;

// As far as Slurm's variables tell.
Place place_from_slurm(const spec::Environment& environment);

// What the supervisor has sent, with Slurm's variables for any fields that it has left open.
Place complete_place(Place given, const spec::Environment& environment);
// For ranks that srun or mpirun has started with no supervisor, and that meet through PMIx. Throws
// InputError if there are several and they have no PMIx.
Place place_from_pmix(const spec::Environment& environment);

// Slurm's "2(x3),1".
std::vector<int> expand_counts(std::string_view compressed);

// A task that called the host over loopback is at `host_address`, if that is known.
protocol::Endpoint as_seen_by_others(protocol::Endpoint endpoint, const std::string& host_address);

// From what the tasks themselves report. Slurm counts the components of a heterogeneous step apart,
// although they may share a node, and knows neither addresses nor ports.
class Placement {
 public:
  // By rank.
  Placement(std::vector<protocol::Endpoint> endpoints, const std::string& host_address);

  Place place(int rank, bool with_peers) const;

 private:
  std::vector<protocol::Endpoint> endpoints_;
  std::vector<Place> places_;
};

}  // namespace sgang::plan
