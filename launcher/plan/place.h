#pragma once

// Where each task of a step stands among the others.

#include "comm/protocol/messages.h"
#include "launcher/job/expand.h"

namespace sgang::plan {

using protocol::Place;

// As far as Slurm's variables tell.
Place place_from_slurm(const spec::Environment& environment);

// Slurm's "2(x3),1".
std::vector<int> expand_counts(std::string_view compressed);

// From what the tasks themselves report. Slurm counts the components of a heterogeneous step apart,
// although they may share a node, and knows neither addresses nor ports.
class Placement {
 public:
  // By rank. A task that called the host over loopback is at `host_address`, if that is known.
  Placement(std::vector<protocol::Endpoint> endpoints, const std::string& host_address);

  Place place(int rank, bool with_peers) const;

 private:
  std::vector<protocol::Endpoint> endpoints_;
  std::vector<Place> places_;
};

}  // namespace sgang::plan
