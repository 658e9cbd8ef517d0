#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"

namespace sgang::host {

// One run of a job's `setup`, `node_setup` or `teardown`, ready to be started.
class Hook {
 public:
  static Hook setup(const spec::JobSpec& job, process::Environment environment);
  Hook(const std::string& name, const std::string& lines, process::Environment environment);

  process::Command& command() { return command_; }
  // What `setup` changed in the environment, once it has ended well.
  std::string exports() const;

 private:
  Hook(const std::string& script, process::Environment environment);

  Fd nothing_;
  Fd script_;
  Fd exports_;
  process::Command command_;
};

// The job's `workdir` on the host, or where its file is if the host has no such place, or that
// needs a variable that is not set yet.
std::string hook_directory(const spec::JobSpec& job, const process::Environment& environment);

// Runs `node_setup` in the environment of a rank, unless another rank of the node has. Throws Error
// if it fails.
void set_up_node(const std::string& lines, const process::Environment& environment);

}  // namespace sgang::host
