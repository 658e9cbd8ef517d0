#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/file.h"
#include "engine/model/model.h"

namespace sgang::engine {

class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual size_t size() const = 0;
  virtual SampleShape shape() const = 0;
  // Differs when the samples do, wherever and however they are stored.
  virtual std::string fingerprint() const = 0;
  virtual void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const = 0;
};

struct Data {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> test;  // null if there is none
};

// IDX files by MNIST's names, plain or gzipped. Throws InputError for anything amiss.
Data load_idx(const fs::path& directory, size_t classes);

}  // namespace sgang::engine
