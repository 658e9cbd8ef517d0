#pragma once

// A JobSpec written out again.

#include <map>

#include "launcher/job/job_spec.h"

namespace sgang::spec {

// JSON that is a job file for the same job, with its defaults filled in.
std::string canonical_job(const JobSpec& job);

// The settings that affect what training produces, by key.
std::map<std::string, std::string> result_settings(const JobSpec& job);

// A job as it was submitted: what is stored in its record and handed to its ranks.
struct Submission {
  JobSpec job;
  std::string id;              // of its record, if it has one
  bool resume = false;         // continue from a checkpoint whose settings differ
  bool fresh = false;          // move old checkpoints aside before starting
  bool other_command = false;  // the job file has another, as in `sgang run FILE -- COMMAND`
  bool continues = false;      // its directory held a checkpoint when it was submitted
  bool keeps_group = false;    // its programs stay in the process groups that Slurm watches
};

// One line of JSON, which carries its format's version.
std::string encode_submission(const Submission& submission);
Submission decode_submission(std::string_view text);

}  // namespace sgang::spec
