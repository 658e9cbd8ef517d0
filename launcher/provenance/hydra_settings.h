#pragma once

// Hydra reads those files and folders among a program's settings that something names. The name
// may be met before the folder or after it.

#include <functional>
#include <unordered_set>

#include "launcher/provenance/rank_files.h"

namespace sgang::provenance {

class HydraSettings {
 public:
  HydraSettings(RankFiles& files, std::function<void(const fs::path&)> found)
      : files_(files), found_(std::move(found)) {}

  // Takes the words of a file that uses Hydra, and the folder that holds it.
  void add_directories_of(const std::vector<std::string>& words, const fs::path& beside);
  void mention(const std::string& word);

 private:
  void add_directory(const fs::path& directory);
  void take_named(const std::string& key);

  RankFiles& files_;
  std::function<void(const fs::path&)> found_;
  std::set<fs::path> directories_;
  std::unordered_set<std::string> mentioned_;
  std::multimap<std::string, fs::path> unnamed_;  // by the name to wait for
};

}  // namespace sgang::provenance
