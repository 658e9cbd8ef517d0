#pragma once

// Which columns of a table are no data. One is left out only where that is certain, and one that
// may be either is refused.

#include "engine/data/csv_head.h"
#include "engine/data/csv_layout.h"

namespace sgang::engine {

// As pandas and R name a column that had no name when they read it.
bool is_unnamed(std::string_view name);
bool names_an_identifier(std::string_view name);

// Before the label is chosen.
void mark_remarks(const TableHead& head, TableLayout& layout);
void mark_row_numbers(const TableHead& head, TableLayout& layout);
// For a test table whose header is not that of the training table.
void mark_as_in_training(const TableHead& head, const TableLayout& training, TableLayout& layout);

}  // namespace sgang::engine
