#include "launcher/store/owner.h"

#include "launcher/slurm/client.h"
#include "launcher/slurm/config.h"

namespace sgang::store {

Owner Owner::here(const fs::path& project) { return {this_cluster(), project, this_folder()}; }

std::string Owner::text() const {
  const std::string place = project.empty() ? "an unknown folder" : project;
  return cluster.empty() ? place : place + " on " + cluster;
}

std::string this_cluster() {
  static const std::string name = []() -> std::string {
    try {
      return slurm::cluster_name();
    } catch (const slurm::Refusal&) {
      return "";
    }
  }();
  return name;
}

std::string this_folder() {
  std::error_code ignored;
  return fs::current_path(ignored);
}

}  // namespace sgang::store
