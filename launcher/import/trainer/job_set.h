#pragma once

// A runtime's template, and the changes that a TrainJob makes to its pods.

#include "launcher/import/object.h"

namespace sgang::import {

struct ReplicatedJob {
  std::string name;
  std::string step;  // "trainer", an initializer, or empty
  Location where;
  Node pod;  // its template
  int pods = 1;
  Words after;  // the jobs that must have ended before it starts
  uint64_t retries = 6;
  uint64_t deadline = 0;  // in seconds

  // Throws InputError if the pod has none of that name.
  Node& container(const std::string& wanted);
};

class JobSet {
 public:
  // `holder` is the runtime's `template`.
  explicit JobSet(Object holder);

  // These are null if there is none.
  ReplicatedJob* named(std::string_view name);
  ReplicatedJob* of_step(std::string_view step);

  // runtimePatches, and the podSpecOverrides and podTemplateOverrides of earlier releases.
  void apply_patches(Object& train_job);
  // Gives each pod the volumes of volumeClaimPolicies that it mounts and does not have.
  void add_claimed_volumes();

  std::vector<ReplicatedJob> jobs;
  uint64_t restarts = 0;
  std::vector<Field> deciding;  // the names of those that must succeed; empty for all

 private:
  void read_job(Object& holder);
  ReplicatedJob& require(const Field& name);

  Words claimed_;
};

// Makes each of those volumes in a job's tree a directory in its checkpoint.dir.
void place_claimed_volumes(Node& tree);

// As a strategic merge patch: a list's items are matched by their names, and any other value is
// replaced.
void merge_patch(Node& base, const Node& patch);

}  // namespace sgang::import
