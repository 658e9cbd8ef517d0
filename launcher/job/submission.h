#pragma once

// A job as it is stored: in its record, in its batch script, and in the messages to its ranks.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

struct Submission {
  JobSpec job;
  std::string id;              // of its record, if it has one
  bool resume = false;         // continue from a checkpoint whose settings differ
  bool fresh = false;          // move old checkpoints aside before starting
  bool other_command = false;  // the job file has another, as in `sgang run FILE -- COMMAND`
  bool continues = false;      // its directory held a checkpoint when it was submitted
  bool keeps_group = false;    // its programs stay in the process groups that Slurm watches
};

// One line of JSON, which carries its format's version. It holds no secret's value.
std::string encode_submission(const Submission& submission);

// Reads any format up to the present one. The job was checked when it was submitted, and is not
// checked again, so a stricter release still reads it. Throws Error for damaged text.
Submission decode_submission(std::string_view text);

}  // namespace sgang::spec
