#pragma once

#include <array>

// A rank's variables in a container: the host's, then the image's, then those of sgang and the job.

#include "launcher/rank/container/config.h"

namespace sgang::rank {

// Lists of the host's directories, which mean nothing in an image.
inline constexpr std::array search_paths{"PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH"};

// `environment` has the image's variables, and `ranks` what the rank would have had on the host.
void force_variables(const ContainerConfig& config, const process::Environment& ranks,
                     process::Environment& environment);

// Each rank's container is a user namespace of its own, in which it cannot reach into the others.
void avoid_peeking(process::Environment& environment);

}  // namespace sgang::rank
