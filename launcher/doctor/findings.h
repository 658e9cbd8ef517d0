#pragma once

#include "launcher/doctor/report.h"

namespace sgang::doctor {

struct Finding {
  enum class Level : uint8_t { ok, note, problem };

  std::string check;
  Level level = Level::ok;
  std::string text;
  std::string fix;
};

struct Cluster {
  bool pmix = false;
  bool plugin = false;  // srun has its options
  std::string directory;
  std::vector<Report> nodes;
};

// Pure.
std::vector<Finding> examine(const Cluster& cluster);

}  // namespace sgang::doctor
