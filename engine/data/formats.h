#pragma once

// Each format has two functions: one checks the start of its files, and one loads them whole.

#include "engine/data/csv_parser.h"
#include "engine/data/dataset.h"
#include "engine/data/sources.h"

namespace sgang::engine {

struct DataSummary {
  SampleShape shape;
  uint64_t bytes = 0;  // of numbers; 0 where only the whole load can tell
};

DataSummary inspect_idx(const Source& source);
std::unique_ptr<Dataset> load_idx_pair(const Source& source, size_t classes, const fs::path& cache);

DataSummary inspect_npy(const Source& source, size_t classes);
std::unique_ptr<Dataset> load_npy(const Source& source, size_t classes, const fs::path& cache);

// What the training table decides for the test table.
struct TrainingTable {
  Guessing guessing = Guessing::all;
  std::optional<TableLayout> layout;  // none if the training data is no table
  TableReading reading;               // with its classes sorted
};

// They fill in `training` for the training data, and follow it for the test data.
DataSummary inspect_csv(const Source& source, const TrainConfig& train, bool is_test,
                        TrainingTable& training);
std::unique_ptr<Dataset> load_csv(const Source& source, const TrainConfig& train, bool is_test,
                                  TrainingTable& training, const fs::path& cache);

void inspect_text(const Sources& sources, const BertConfig& bert);
Data load_text(const Sources& sources, const BertConfig& bert, const fs::path& cache);

}  // namespace sgang::engine
