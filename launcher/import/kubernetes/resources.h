#pragma once

// Kubernetes' quantities, as what Slurm can hand out.

#include "launcher/import/object.h"
#include "launcher/job/job_spec.h"

namespace sgang::import {

// 2, 0.5, 250m, 1e3, 4G (a power of 1000) or 4Gi (of 1024).
std::optional<double> parse_quantity(std::string_view text);
double quantity_in(const Field& field);

// Of one pod. Each is 0 where it is not given.
struct Resources {
  int cpus = 0;
  uint64_t mebibytes = 0;
  spec::Gpus gpus;

  bool operator==(const Resources&) const = default;
  // Takes one entry of requests or limits, rounded up.
  void read(const std::string& name, const Field& amount, Warnings& warnings);
};

// An allocation is request and limit at once, so a limit wins: the program may rely on it.
Resources read_resources(Object resources);

}  // namespace sgang::import
