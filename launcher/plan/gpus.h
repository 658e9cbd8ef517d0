#pragma once

// The GPUs that a process sees, and which of them are a rank's own.

#include "launcher/job/job_spec.h"
#include "launcher/plan/place.h"

namespace sgang::plan {

// Tells a replacement, which is alone in its step, which of the GPUs that it sees is its own.
inline constexpr const char* gpu_slot_variable = "SGANG_GPU_SLOT";

// Slurm sets a list for each maker's GPUs. These are the ones that are set.
spec::Environment gpu_lists(const spec::Environment& environment);
// The name of one that has another value than in `lists`, or else empty.
std::string changed_gpu_list(const spec::Environment& lists, const spec::Environment& environment);

// The list that counts: `chosen` if that is set, since the others are then only Slurm's.
std::string gpu_list_name(const spec::Environment& environment, const std::string& chosen = "");
std::vector<std::string> visible_gpus(const spec::Environment& environment,
                                      const std::string& chosen = "");

struct OwnGpus {
  int local_rank = 0;  // indexes the GPUs that the rank sees
  int sharers = 1;     // the ranks among which those are shared out
  std::string list;    // the variable that names them
  std::vector<std::string> devices;
};
// A task sees all of its node's GPUs, or some, by how they were asked for. `wanted` is 0 where the
// job does not say how many a task has. Sets SGANG_GPUS.
OwnGpus assign_gpus(const Place& place, int wanted, const std::string& chosen,
                    spec::Environment& environment);
void show_only(OwnGpus& own, spec::Environment& environment);

// Whether the job's programs number a node's processes by themselves, and take the GPU of that
// number.
bool picks_gpu_on_node(const spec::JobSpec& job);
// Whether sgang, and not Slurm, shows each of the role's ranks only its own GPUs. Slurm's binding
// may also deny a task its neighbours' devices, and NCCL fails as it opens them for peer-to-peer.
bool binds_gpus_itself(const spec::JobSpec& job, const spec::Role& role);

// The place of the rank's first GPU among all of its node's. `slurms` is the environment that the
// task began with, and `ranks` the one that sgang has made of it.
std::optional<size_t> gpu_on_the_node(const spec::Environment& slurms,
                                      const spec::Environment& ranks);

}  // namespace sgang::plan
