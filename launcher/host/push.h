#pragma once

// Sends a job's changes to its bucket, without replacing what others have put there meanwhile.

#include "launcher/host/inventory.h"

namespace sgang::host {

// A job's copy of a bucket. All its volumes on that bucket share it, and see each other's files.
struct Copy {
  spec::Bucket bucket;
  fs::path directory;
  bool writable = false;
  std::vector<std::string> parts;  // the volumes' sub_paths; none for all

  // Written once the copy is whole.
  fs::path inventory() const { return directory.native() + ".json"; }
  std::string url() const { return "s3://" + bucket.path; }
};

struct PushOptions {
  std::string aside;     // the folder of the bucket that takes the changes which are in conflict
  fs::path checkpoints;  // the job's directory for them; empty if that is not known
  fs::path lock_file;    // shared by the jobs that may push at the same time
};

// Gives a message if some changes went to `aside`. Throws Error; it may then be called again.
std::optional<std::string> push(const Copy& copy, const PushOptions& options,
                                const process::Environment& environment);

}  // namespace sgang::host
