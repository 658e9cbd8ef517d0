#pragma once

// What one rank runs, and in what environment. The rank agent and the SPANK plugin both use this.

#include "launcher/spec/encode.h"
#include "launcher/spec/expand.h"

namespace sgang::plan {

using spec::Environment;

struct Replica {
  const spec::Role* role = nullptr;
  int index = 0;

  std::string name() const;
};
// Ranks are numbered through the roles in the order of the job file.
Replica replica_at(const spec::JobSpec& job, int rank);

struct Place {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int node_rank = 0;
  int nodes = 1;
  int restarts = 0;

  // Of a task in a Slurm step, from its variables.
  static Place from_slurm(const Environment& environment);
};

// Slurm's "2(x3),1".
std::vector<int> expand_counts(std::string_view compressed);

// These throw InputError where the job uses a variable that is not set.

Environment task_environment(const spec::JobSpec& job, const Place& place, Environment inherited);
// A path of the job, with its variables expanded, made absolute.
std::string resolve_path(const spec::JobSpec& job, const std::string& path,
                         const Environment& environment);
std::vector<std::string> command_line(const spec::JobSpec& job, const spec::Role& role,
                                      const Environment& environment);
engine::Config engine_config(const spec::Submission& submission, const Environment& environment);

// Without what an enclosing job left in it, which would mislead a job submitted from there.
Environment outside_any_job(Environment environment);

}  // namespace sgang::plan
