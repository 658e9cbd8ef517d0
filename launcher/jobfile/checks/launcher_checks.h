#pragma once

// What a job takes from the launchers in its commands: its size, its GPUs, its framework, and who
// runs the command. What they cannot mean together with the job is refused.

#include "launcher/command/launch_search.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

class JobLaunchers {
 public:
  // `environment` is that of the submission.
  JobLaunchers(JobFile& file, const Environment& environment);

  // Fills in what the role leaves open. True if that gave the number of replicas.
  bool complete(Role& role);
  // Once every role has its shape: settles `launch`.
  void choose_launch();

 private:
  const Launches& launches_of(const Role& role);
  yaml::Location where(const Role& role) const;
  bool gives(const Role& role, std::string_view keys) const;

  bool holds_launcher(const Role& role, const FoundLaunch& launch) const;
  bool take_counts(Role& role, const FoundLaunch& launch);
  bool take_range(Role& role, const Launcher& launcher);
  void take_gpus(Role& role, const Launcher& launcher, bool holds);
  void choose_for(const Role& role, bool everywhere);

  JobFile& file_;
  JobSpec& job_;
  const Environment& environment_;
  // By role, or under "" for those that have the job's command.
  std::map<std::string, Launches> found_;
};

}  // namespace sgang::spec
