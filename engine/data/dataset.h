#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "engine/config/config.h"
#include "engine/model/model.h"

namespace sgang::engine {

class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual size_t size() const = 0;
  virtual SampleShape shape() const = 0;
  // Differs when the samples do, wherever and however they are stored.
  virtual std::string fingerprint() const = 0;
  // shape().size() inputs and shape().labels() labels for each sample. Text has its tokens there.
  virtual void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const = 0;
  // These will be read soon. It does not wait for the disk.
  virtual void read_ahead(std::span<const uint64_t> /*ids*/) const {}
};

struct Data {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> test;        // null if there is none
  std::vector<std::string> vocabulary;  // of text, by id
};

// IDX files by MNIST's names, plain or gzipped. Throws InputError for anything amiss.
Data load_idx(const fs::path& directory, size_t classes);

}  // namespace sgang::engine
