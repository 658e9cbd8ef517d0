#pragma once

// The options of sbatch, by their long names without dashes.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

std::vector<std::string> sbatch_option_names();

// Whether it is one of sbatch's own that a job file may have.
bool is_sbatch_option(std::string_view name);
// Whether it is none of sbatch's own, and so can only be one that a site's plugin adds.
bool is_site_option(std::string_view name);
// Both are false for an option whose value may be left out, and for an unknown one.
bool takes_value(std::string_view name);
bool takes_no_value(std::string_view name);

// Reads the word at `at`, which starts with a dash, as sbatch's getopt does, and moves past it and
// its value. Several letters give several options. One that a site's plugin adds can have a value
// only after "=", unless it is sgang's own. Throws InputError, having moved past the word.
SlurmOptions read_sbatch_option(const std::vector<std::string>& words, size_t& at);

}  // namespace sgang::spec
