#pragma once

// The #SBATCH lines of a batch script, read as sbatch reads them.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

struct Directive {
  SlurmOption option;  // by its long name
  int line = 0;
};

struct Directives {
  struct Remark {
    int line = 0;
    std::string cause;
  };

  // One list for each part of a heterogeneous job, in the order written. Of two options with the
  // same name, the later one counts.
  std::vector<std::vector<Directive>> components{1};
  std::vector<Remark> errors;   // for which sbatch refuses the script
  std::vector<Remark> ignored;  // what looks like a directive, and sbatch passes over
};

Directives read_directives(std::string_view script);

}  // namespace sgang::spec
