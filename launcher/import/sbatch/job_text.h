#pragma once

#include "launcher/import/sbatch/script.h"

namespace sgang::import::sbatch {

// A job file for a person to go on with: its keys in the manual's order, and its scripts as blocks.
std::string job_text(Node job);

// The notes, each above the lines that it is about.
std::string notes_as_comments(const std::vector<Note>& notes, const Script& script);

}  // namespace sgang::import::sbatch
