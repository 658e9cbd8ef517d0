#pragma once

// What `sgang doctor` can tell of a site from a login node, with no allocation.

#include "launcher/doctor/findings.h"
#include "launcher/slurm/settings.h"

namespace sgang::doctor {

struct Site {
  bool has_slurm = false;                     // some of its commands are on PATH
  std::vector<std::string> missing_programs;  // of those in `programs`
  std::string slurm_error;                    // why its settings are not known
  slurm::Settings settings;
  bool lists_pmix = false;
  std::string pmix_error;  // why srun cannot load it
  bool plugin = false;
  bool pyxis = false;
  std::string ports;  // the range that jobs would listen in; empty for any
  int port_count = 0;

  std::string directory;
  std::string directory_error;
  std::string file_system;  // its type, as mount shows it
  bool locks = false;

  std::string namespace_advice;  // empty if a user can have a mount namespace
  std::vector<std::string> rdma_ports;
  bool verbs = false;                      // the library can be loaded
  std::optional<uint64_t> memlock_kib;     // the soft limit, if there is one
  std::vector<std::string> missing_parts;  // of those in `parts`
};

// What to look for on PATH.
std::vector<std::string> programs();
// What to look for under sgang's prefix.
std::vector<std::string> parts();

// Pure. Something that is lacking is a note, which says what works without it. A problem keeps
// every job from running.
std::vector<Finding> examine(const Site& site);

}  // namespace sgang::doctor
