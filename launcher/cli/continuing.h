#pragma once

// Settles, before a job is handed over, which checkpoints it has and whether it may continue them.

#include "launcher/job/submission.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/store/owner.h"

namespace sgang::cli {

bool has_default_directory(const spec::JobFile& file);

// If the file leaves checkpoint.dir to the default, points the submission at its project's folder.
void choose_checkpoints(const spec::JobFile& file, spec::Submission& submission,
                        const store::Owner& owner);

// Refuses a job that differs from the one whose checkpoints it would continue, and then makes its
// default folder its own. Its code must have been taken. A directory that is known only on the
// nodes is left to the supervisor.
void claim_checkpoints(const spec::JobFile& file, spec::Submission& submission);

// Every rank of a job with no supervisor comes here, so outside an allocation Slurm is asked for
// the cluster only where that picks the folder.
store::Owner unsupervised_owner(const spec::JobFile& file);

// What a supervisor would do for the checkpoints of such a job, once they have been chosen. Of the
// processes that start it, only the `leader` changes them. `file` is null for a job that was passed
// on.
void start_unsupervised(const spec::JobFile* file, const spec::Submission& submission, bool leader);

// The job of --sgang-job, with its checkpoints settled and all but its command compared.
spec::JobSpec job_for_steps(const spec::JobFile& file);
// Compares the command that a step of such a job runs, and enters it in the history.
void start_step(const spec::JobSpec& job, const std::vector<std::string>& command);

}  // namespace sgang::cli
