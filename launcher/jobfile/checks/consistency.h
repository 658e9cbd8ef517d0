#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// These work out what follows from several keys together, and refuse what they cannot mean
// together: first for the name and each role, and then for the rest.
void complete_roles(JobFile& file, const Environment& environment);
void complete_and_check(JobFile& file);

// Puts one replica on each node where the job has to know how many share a node and does not say:
// under `launch: per-node`, or when GPUs are asked for by node.
void complete_placement(const JobSpec& job, Role& role);

}  // namespace sgang::spec
