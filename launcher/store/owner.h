#pragma once

// The project and cluster that a job belongs to. Two jobs of one name are the same job only if they
// have the same owner.

#include <string>

#include "base/file.h"

namespace sgang::store {

struct Owner {
  // Empty where there was no Slurm to ask, and in records that name none. That matches any cluster.
  std::string cluster;
  std::string project;  // the folder of the job file, or else the one that it was submitted from
  std::string submitted_from;

  // For a job of that project which is being started by this process.
  static Owner here(const fs::path& project);

  bool on(const std::string& other_cluster) const {
    return cluster.empty() || other_cluster.empty() || cluster == other_cluster;
  }
  bool same_as(const Owner& other) const { return project == other.project && on(other.cluster); }
  // "/home/ann/gpt on tiger".
  std::string text() const;
};

// Empty if Slurm is not installed, or did not answer when it was first asked.
std::string this_cluster();

// The working directory, or empty if it has been removed.
std::string this_folder();

}  // namespace sgang::store
