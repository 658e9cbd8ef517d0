#pragma once

// The files that a role's ranks will see, through their volumes, as seen from where it is
// submitted.

#include <map>
#include <set>

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::provenance {

class RankFiles {
 public:
  // Throws InputError if only each rank can know where it starts.
  RankFiles(const spec::JobSpec& job, const spec::Role& role, process::Environment environment);

  const fs::path& start() const { return start_; }
  // With the job's `env`.
  const process::Environment& environment() const { return environment_; }

  fs::path on_host(const fs::path& path) const;
  fs::file_type type_of(const fs::path& path) const;
  // None for what is no directory. Each is listed once.
  const std::set<std::string>& names_in(const fs::path& directory);
  // The path relative to the ranks' working directory, if it lies inside that.
  std::string name_of(const fs::path& path) const;

 private:
  const spec::JobSpec& job_;
  const spec::Role& role_;
  process::Environment environment_;
  fs::path start_;
  std::map<fs::path, std::set<std::string>> listings_;
};

}  // namespace sgang::provenance
