#pragma once

#include "engine/data/cache.h"
#include "engine/data/csv_cells.h"
#include "engine/data/csv_layout.h"

namespace sgang::engine {

// What a table's samples leave to be known, and what the training table decides for the test table.
struct TableReading {
  std::optional<DecimalMark> mark;
  std::vector<std::string> classes;  // empty if the labels are numbers
};

// Writes each sample's floats, and then its label in 32 bits. A class that has a name is stored as
// its place in the order of appearance. `training` is null for the training table, and otherwise
// has its classes sorted. `label_given` says whether train.label is set.
TableReading parse_table(const TableLayout& layout, size_t classes, const TableReading* training,
                         bool label_given, EntryWriter& writer);

// Refuses what is amiss in the first block, whatever the rest may hold.
void check_table_start(const TableLayout& layout, size_t classes);

}  // namespace sgang::engine
