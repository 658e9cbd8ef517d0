#pragma once

#include <functional>

#include "comm/core/control_channel.h"

namespace sgang::comm {

// Opens a channel at each call, and starts UCX at the first. `host` is as in UcxOptions.
std::function<std::unique_ptr<ControlChannel>()> ucx_control_channels(std::string host = "");

}  // namespace sgang::comm
