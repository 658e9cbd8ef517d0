#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/file.h"
#include "engine/config/config.h"

namespace sgang::engine {

enum class DataFormat : uint8_t { idx, npy, csv, text };

// The files of one split.
struct Source {
  DataFormat format = DataFormat::idx;
  // IDX and NumPy: the inputs, then the labels. CSV: one. Text: any number, in name order.
  std::vector<fs::path> files;
};

struct Sources {
  Source train;
  std::optional<Source> test;
};

// Decides from names alone. Throws InputError unless there is one reading, which suits the model.
Sources find_sources(const TrainConfig& train);

}  // namespace sgang::engine
