#pragma once

// What a job or a step must not inherit from the job or the rank that starts it.

#include <functional>

#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"

namespace sgang::plan {

// The directories that sgang puts on a rank's PYTHONPATH and PATH have these names.
inline constexpr const char* hook_directory_name = "_sgang_startup";
inline constexpr const char* stand_ins_prefix = "sgang-stand-ins-";

// As opposed to a batch script, or a shell outside any job.
bool is_task_of_srun(const spec::Environment& environment);

// Notes in `environment` the values of these, which were set for the rank's place.
void note_place_variables(const std::vector<std::string>& names, spec::Environment& environment);
// The same for those that are not in `before`.
void note_added_variables(const spec::Environment& before, spec::Environment& environment);
// Without those that still have that value, and without the rest of what made it a rank's.
spec::Environment outside_any_rank(spec::Environment environment);
// The same, and without what Slurm has set for the enclosing job.
spec::Environment outside_any_job(spec::Environment environment);

// For an srun whose tasks sgang sets up itself, in an allocation that had the plugin's options.
spec::Environment without_plugin(spec::Environment environment);

// The same for one of the job's own sruns, which also takes no options from the allocation's
// variables that would undo its arguments.
spec::Environment for_own_step(const spec::JobSpec& job, spec::Environment environment);
// For a replacement that is to choose among the GPUs of its role.
spec::Environment without_gpu_binding(spec::Environment environment);

// From PATH, and from bash's exported functions.
void remove_stand_ins(spec::Environment& environment);
// For a variable such as PATH. One that is left with nothing is unset.
void remove_from_path(const std::string& name, spec::Environment& environment,
                      const std::function<bool(const std::string&)>& unwanted);

}  // namespace sgang::plan
