#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

// Reads options as srun's getopt does, by their long names, from `at` up to the first word that is
// not one, and leaves `at` there. `more` names further long options that take a value. An option
// that is not known, as from a site's plugin, can have a value only after "=".
SlurmOptions read_srun_arguments(const std::vector<std::string>& words, size_t& at,
                                 const std::vector<std::string>& more = {});

bool is_srun_option(std::string_view name);
// The job file's `srun` section.
SlurmOptions read_srun_options(const Field& section);

}  // namespace sgang::spec
