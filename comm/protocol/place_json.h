#pragma once

#include "base/json.h"
#include "comm/protocol/messages.h"

namespace sgang::protocol {

SGANG_JSON_FIELDS(Endpoint, node, address, port)
SGANG_JSON_FIELDS(Place, rank, size, local_rank, local_size, node_rank, nodes, restarts, cross_rank,
                  cross_size, even, address, master, peers, on_node_known)

}  // namespace sgang::protocol
