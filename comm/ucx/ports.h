#pragma once

#include <string>

namespace sgang::comm::ucx {

// Whether UCX may use an RDMA port here.
bool has_rdma();
// The RDMA ports that it may use, for messages: "port mlx5_0:1 of node7". Empty if none.
const std::string& own_ports();

}  // namespace sgang::comm::ucx
