#pragma once

// What one rank runs, and in what environment. The rank agent and the SPANK plugin both use this.

#include "launcher/job/submission.h"
#include "launcher/plan/place.h"

namespace sgang::plan {

using spec::Environment;

struct Replica {
  const spec::Role* role = nullptr;
  int index = 0;

  std::string name() const;
};
// Ranks are numbered through the roles in the order of the job file, but servers come last.
Replica replica_at(const spec::JobSpec& job, int rank);

// The CPUs of one replica. 0 if that is not known.
int cpus_of(const spec::JobSpec& job, const spec::Role& role, const Place& place,
            const Environment& environment);

// What is the same for the ranks, `setup` and `teardown`.
Environment job_environment(const spec::JobSpec& job, Environment inherited);

// Sets those of the job's `env` that need nothing that only a rank has.
void apply_usable_env(const spec::JobSpec& job, Environment& environment);

// These throw InputError where the job uses a variable that is not set.

Environment task_environment(const spec::JobSpec& job, const Place& place, Environment inherited);
// A path of the job, with its variables expanded, made absolute.
std::string resolve_path(const spec::JobSpec& job, const std::string& path,
                         const Environment& environment);
std::vector<std::string> command_line(const spec::JobSpec& job, const spec::Role& role,
                                      const Environment& environment, const std::string& sgang);
// For the rank whose environment this is. The check at submission is no rank, and gets no GPU.
engine::Config engine_config(const spec::Submission& submission, const Environment& environment);

// NAME=VALUE to set, or NAME to unset, each ending with a NUL.
std::string changes_between(const Environment& before, const Environment& after);
Environment with_changes(Environment environment, std::string_view changes);

}  // namespace sgang::plan
