#pragma once

// Each format's two entries: a look at the start of its files, and the whole load.

#include "engine/data/dataset.h"
#include "engine/data/sources.h"

namespace sgang::engine {

struct Glance {
  SampleShape shape;
  uint64_t bytes = 0;  // of numbers; 0 where only the whole load can tell
};

Glance glance_at_idx(const Source& source);
std::unique_ptr<Dataset> load_idx_pair(const Source& source, size_t classes, const fs::path& cache);

Glance glance_at_npy(const Source& source, size_t classes);
std::unique_ptr<Dataset> load_npy(const Source& source, size_t classes, const fs::path& cache);

// What the training table decides for the test table.
struct TableNames {
  std::vector<std::string> columns;  // of the inputs; empty without a header
  std::vector<std::string> classes;  // sorted; empty if the labels are numbers
  std::string label;                 // its column, in words
};

Glance glance_at_csv(const Source& source, const TrainConfig& train);
// It fills in `names` for the training data, and follows them for the test data.
std::unique_ptr<Dataset> load_csv(const Source& source, const TrainConfig& train, bool is_test,
                                  TableNames& names, const fs::path& cache);

void glance_at_text(const Sources& sources, const BertConfig& bert);
Data load_text(const Sources& sources, const BertConfig& bert, const fs::path& cache);

}  // namespace sgang::engine
