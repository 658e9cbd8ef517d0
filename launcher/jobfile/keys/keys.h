#pragma once

#include "base/json.h"
#include "launcher/job/job_spec.h"
#include "launcher/jobfile/field.h"

namespace sgang::spec {

// What a key reads into and writes from. `role` is the one being visited, for keys under `roles`.
struct Target {
  JobSpec& job;
  Role& role;

  engine::TrainConfig& train() const { return job.train ? *job.train : job.train.emplace(); }
  Stepping& stepping() const { return job.stepping ? *job.stepping : job.stepping.emplace(); }
  engine::OptimizerConfig& optimizer() const { return train().optimizer; }
};

// One key of the job file. The parser, its messages, `render --json`, the schema and the reference
// page all come from the table of these.
struct Key {
  std::string_view path;  // "*" stands for a role's name
  std::string_view help;
  void (*read)(const Field&, Target);
  Json (*write)(Target);  // null where the key does not apply
};

const std::vector<Key>& keys();
// Null if it has none.
Json default_of(const Key& key);

inline constexpr uint64_t most_steps = 1'000'000'000'000;

template <typename T>
Json when(bool applies, const T& value) {
  return applies ? Json(value) : Json();
}
inline Json given_text(const std::string& text) { return when(!text.empty(), text); }

}  // namespace sgang::spec
