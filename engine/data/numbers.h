#pragma once

// What IDX, NumPy and CSV files have in common.

#include <functional>

#include "engine/data/cache.h"
#include "engine/data/dataset.h"

namespace sgang::engine {

inline constexpr size_t most_sample_values = size_t{1} << 24;
inline constexpr uint64_t most_file_bytes = uint64_t{1} << 50;

struct NumberType {
  char kind = 'u';  // NumPy's letters: b, i, u or f
  size_t size = 1;
  bool swapped = false;  // its byte order is not this machine's
};

// Rows of numbers, one for each sample.
struct Rows {
  std::shared_ptr<const Storage> storage;
  uint64_t offset = 0;
  size_t stride = 0;
  NumberType type;
};

struct Numbers {
  size_t size = 0;
  SampleShape shape;
  Rows inputs;
  Rows labels;
  std::vector<int32_t> classes;  // by stored label; empty if that is the class
  uint64_t checksum = 0;
};

// Unsigned bytes are pixels, which are scaled to 0..1.
void decode_inputs(NumberType type, const uint8_t* bytes, size_t count, float* out);
double decode_label(NumberType type, const uint8_t* bytes);
// Why `label` is not a class, to follow "the label 3.5", or nothing if it is one.
std::string label_fault(double label, size_t classes);

// From the checksum of each sample's floats followed by its class, so that the format is no matter.
uint64_t shaped_checksum(uint64_t samples, const SampleShape& shape);
// `survey` checks every sample and gives their checksum. Of large files it is asked only once.
uint64_t surveyed(const Numbers& numbers, const fs::path& cache, const CacheKey& key,
                  const std::function<uint64_t()>& survey);

std::unique_ptr<Dataset> make_dataset(Numbers numbers);

}  // namespace sgang::engine
