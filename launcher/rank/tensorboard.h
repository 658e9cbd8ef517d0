#pragma once

#include "launcher/store/record.h"

namespace sgang::rank {

// `sgang tensorboard`, which the supervisor starts on a node. It becomes tensorboard_server.py, on
// the host or in the job's image. If it cannot, it leaves the cause in the record and returns.
int run_tensorboard(const store::Record& record);

}  // namespace sgang::rank
