#pragma once

// What a file's name says about the part that it has in a job.

#include "base/file.h"

namespace sgang::provenance {

bool is_code(const fs::path& name);
// Code, or settings in a format that serves for little else.
bool is_source(const fs::path& name);
bool is_weights(const fs::path& name);
bool is_data(const fs::path& name);
bool is_log(const fs::path& name);
// What frameworks write as a run starts, such as hparams.yaml. Nothing continues from it.
bool describes_a_run(const fs::path& name);

// Whether a file's name, or the option before it, has a word such as "metrics" or "out".
bool suggests_output(std::string_view text);

}  // namespace sgang::provenance
