#pragma once

// Where a job's volumes really are. These throw InputError for a variable that is not set.

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

struct Mount {
  std::string source;
  std::string target;
  bool read_only = false;
};

// Where the job keeps its copy of a bucket.
fs::path staged_copy(const spec::JobSpec& job, const spec::Bucket& bucket);

// Of a path, an export or a bucket, without its sub_path. Throws InputError for a name that nothing
// defines, and for an export that this host has not mounted.
fs::path volume_root(const spec::JobSpec& job, const spec::Volume& volume,
                     const process::Environment& environment);
// With its sub_path. Empty for one that only a rank has.
fs::path volume_source(const spec::JobSpec& job, const spec::Volume& volume,
                       const process::Environment& environment);
// Throws InputError if it does not exist, unless it is one that the job makes: a writable directory
// below the job file's. With `create`, that and a sub_path are made.
void require_source(const spec::JobSpec& job, const spec::Volume& volume,
                    const process::Environment& environment, bool create);

// Where a role's ranks start, as they see it.
fs::path rank_directory(const spec::JobSpec& job, const spec::Role& role,
                        const process::Environment& environment);

// Where a path that the role's ranks see is for any other process. Empty if that is in a volume
// which only one rank has.
fs::path host_path(const spec::JobSpec& job, const spec::Role& role, const fs::path& path,
                   const process::Environment& environment);

// Makes a writable mount's directory if nothing is there. Throws InputError for a read-only one.
void prepare_source(const Mount& mount);
// A rank's volumes. Scratch directories and files are made below `own`, on the node. If
// `node_setup` has programs, prepare_source() is left to whoever runs those.
std::vector<Mount> rank_mounts(const spec::JobSpec& job, const spec::Role& role,
                               const fs::path& own, const process::Environment& environment);

}  // namespace sgang::host
