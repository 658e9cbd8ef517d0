#pragma once

#include "launcher/cli/commands.h"
#include "launcher/job/submission.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/store/command_lock.h"

namespace sgang::cli {

spec::ReadOptions read_options(const JobArguments& arguments);
// Throws one InputError with what is wrong in each of the files.
std::vector<spec::JobFile> read_job_files(const JobArguments& arguments);
spec::JobFile read_one_job(const JobArguments& arguments);

// The checks that need this machine's files, made before the job waits in the queue: its paths, its
// data, and whether it may continue from its checkpoints.
void preflight(const spec::JobFile& file, const spec::Submission& submission);

// Refuses a job that its partition's limits would keep waiting for ever.
void require_within_limits(const spec::JobFile& file);

// Checks a job that is about to be started, for each task if it is an array.
spec::Submission prepare(const spec::JobFile& file, const JobArguments& arguments);

// Refuses a prepared job whose name or checkpoint directory a live job has. No other command can
// take them until the lock is dropped, by when each job must have its record.
store::CommandLock reserve(const std::vector<spec::JobFile>& files,
                           const std::vector<spec::Submission>& submissions);

// Takes the snapshot of a job that has been prepared, and with that settles its checkpoints.
void take_code_and_checkpoints(const spec::JobFile& file, spec::Submission& submission);

// Checks them all, and then queues them. Returns the exit status.
int submit_jobs(const std::vector<spec::JobFile>& files, const JobArguments& arguments, bool wait);

// Throws InputError unless it is one, or empty.
spec::Framework checked_framework(const std::string& option, const std::string& name);

}  // namespace sgang::cli
