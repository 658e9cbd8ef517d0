#pragma once

#include "base/file.h"

namespace sgang::engine {

using Scalars = std::vector<std::pair<std::string_view, double>>;

// Scalars in TensorBoard's format. A failure to write is a warning, and never stops training.
class EventFile {
 public:
  explicit EventFile(fs::path directory) : directory_(std::move(directory)) {}

  // Begins a new file, since TensorBoard follows only the last by name, and has it forget what it
  // knows of this step and later ones.
  void start_at(uint64_t step);
  void add(uint64_t step, const Scalars& scalars);

 private:
  void write(uint64_t step, const std::string& fields);

  fs::path directory_;
  Fd file_;
};

}  // namespace sgang::engine
