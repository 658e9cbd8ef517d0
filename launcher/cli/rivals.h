#pragma once

// Keeps two live jobs from sharing a name or a checkpoint directory.

#include "launcher/store/record.h"

namespace sgang::cli {

// On the host. Nothing if it is known only on the nodes, where the claim on the directory settles
// the matter.
std::optional<fs::path> checkpoint_directory(const spec::JobSpec& job);

// Also a suspended job that Slurm still holds.
bool is_active(const store::Record& record);

// Says which active job of another name trains in this one's checkpoint directory, if one does.
std::optional<std::string> checkpoint_rival(const spec::JobSpec& job);

}  // namespace sgang::cli
