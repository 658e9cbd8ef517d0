#pragma once

#include "base/json.h"
#include "launcher/spec/field.h"
#include "launcher/spec/job_spec.h"

namespace sgang::spec {

// What a key reads into and writes from. `role` is the one being visited, for keys under `roles`.
struct Target {
  JobSpec& job;
  Role& role;

  engine::TrainConfig& train() const { return job.train ? *job.train : job.train.emplace(); }
  engine::OptimizerConfig& optimizer() const { return train().optimizer; }
};

// One key of the job file. The parser, its messages, `render --json`, the check before resuming and
// the reference page all come from the table of these.
struct Key {
  std::string_view path;  // "*" stands for a role's name
  std::string_view help;
  void (*read)(const Field&, Target);
  Json (*write)(Target);  // null where the key does not apply
  bool affects_result = false;
};

const std::vector<Key>& keys();

}  // namespace sgang::spec
