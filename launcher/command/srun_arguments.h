#pragma once

// The command line of srun.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

enum class Takes : uint8_t { nothing, value, optional_value };

struct SrunOption {
  std::string name;
  char letter = 0;
  Takes takes = Takes::nothing;
};

const std::vector<SrunOption>& srun_options();
// By its long name. Null if srun has none such.
const SrunOption* find_srun_option(std::string_view name);

// Reads options as srun's getopt does, by their long names, from `at` up to the first word that is
// not one, and leaves `at` there. `more` names further long options that take a value. An option
// that is not known, as from a site's plugin, can have a value only after "=".
SlurmOptions read_srun_arguments(const std::vector<std::string>& words, size_t& at,
                                 const std::vector<std::string>& more = {});

bool is_srun_option(std::string_view name);

}  // namespace sgang::spec
