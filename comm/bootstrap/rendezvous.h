#pragma once

#include <string>

#include "comm/core/generation.h"

namespace sgang::comm {

// Where ranks that have neither a supervisor nor PMIx find each other. Rank 0 listens there.
struct Rendezvous {
  std::string address;
  int port = 0;
  size_t size = 1;
  // Each side proves that it has this before it is told anything, and neither sends it.
  std::string secret;
};

// The first generation. A member's id is its rank plus one. The port is free again on return.
Generation meet(const Rendezvous& rendezvous, const Member& self);

}  // namespace sgang::comm
