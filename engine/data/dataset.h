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
  std::vector<std::string> classes;     // by label, where they have names
  std::string label;                    // the column of a table that holds them
  std::string remark;                   // for the log: what was left out of a table, or kept
};

// What a checkpoint knows of its data.
struct KnownData {
  std::string fingerprint;  // empty without a checkpoint
  std::string classes;      // a line for each
};

// Reads train.data and train.test_data. Throws InputError for anything amiss. What takes a whole
// pass over large files is done once and kept in `cache`, a directory that is made when needed and
// that all ranks may fill at once. With an empty `cache` nothing is written, and it stays in
// memory. A table is read literally if only that gives the `known` data.
Data load_data(const TrainConfig& train, const fs::path& cache, const KnownData& known = {});

// Looks only at headers and first lines, and writes nothing. Throws InputError for anything amiss.
// True if the data is small enough for a login node to go on to load_data() without a cache.
bool check_data(const TrainConfig& train, const KnownData& known = {});

// load_data() for a directory of IDX files, without a cache.
Data load_idx(const fs::path& directory, size_t classes);

}  // namespace sgang::engine
