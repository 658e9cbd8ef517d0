#pragma once

#include "launcher/cli/commands.h"
#include "launcher/spec/encode.h"
#include "launcher/spec/job_file.h"

namespace sgang::cli {

// Throws one InputError with what is wrong in each of the files.
std::vector<spec::JobFile> read_job_files(const JobArguments& arguments);

// The checks that need this machine's files, made before the job waits in the queue: its paths, its
// data, and whether it may continue from its checkpoints.
void preflight(const spec::JobFile& file, const spec::Submission& submission);

// Where the SPANK plugin keeps the job. Slurm passes SLURM_* on even under --export=NONE.
inline constexpr const char* plugin_job_variable = "SLURM_SGANG_JOB";

}  // namespace sgang::cli
