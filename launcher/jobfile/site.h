#pragma once

#include "base/file.h"
#include "launcher/job/job_spec.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// What a job should not have to know, from the site's files and the user's.
struct Site {
  yaml::Node defaults;  // part of a job file
  std::string home;     // where records go; it still holds its variables
  Policy policy;
  std::optional<PortRange> ports;  // unset to follow Slurm's SrunPortRange
  std::vector<Volume> volumes;
  Image image;  // how images run; it has no uri

  // A later file overrides an earlier one, but can only tighten its policy. Throws InputError.
  void add(std::string_view text, const fs::path& source);
  // Gives a job file's tree the defaults that it does not override.
  void fill_in(yaml::Node& job) const;
  // Gives a job's volumes the sources that their names stand for, and its images the defaults.
  void resolve(JobSpec& job) const;
};

}  // namespace sgang::spec
