#pragma once

#include "base/file.h"
#include "launcher/doctor/site.h"

namespace sgang::cli {

// Looks at this host, at `directory`, and at Slurm's settings. It asks for no allocation.
doctor::Site survey_site(const fs::path& directory);

}  // namespace sgang::cli
