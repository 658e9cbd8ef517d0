#pragma once

// Finds the project's own files behind Python's imports. Installed libraries are left out.

#include <functional>

#include "launcher/provenance/rank_files.h"

namespace sgang::provenance {

class PythonImports {
 public:
  // `visited` has the folders that the command runs in, and may grow.
  PythonImports(RankFiles& files, const std::vector<fs::path>& visited,
                std::function<void(const fs::path&)> found)
      : files_(files), visited_(visited), found_(std::move(found)) {}

  // Adds the repository that holds the working directory, since its packages may have been
  // installed with `pip install -e`.
  void add_repository();
  // Wherever the text sets PYTHONPATH.
  void follow_python_path(std::string_view text);
  // `beside` is the folder of the file that imports.
  void follow_module(const std::string& module, const fs::path& beside);
  void follow_source(const std::string& text, const fs::path& beside);

 private:
  void add_package(const fs::path& directory);
  void add_root(const fs::path& given);

  RankFiles& files_;
  const std::vector<fs::path>& visited_;
  std::function<void(const fs::path&)> found_;
  std::set<fs::path> roots_;
  std::set<fs::path> packages_;
};

}  // namespace sgang::provenance
