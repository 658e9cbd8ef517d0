#pragma once

#include "engine/data/csv_cells.h"
#include "engine/data/csv_layout.h"

namespace sgang::engine {

// Adds up a table's inputs, to tell a row of totals or averages from a sample.
class Totals {
 public:
  explicit Totals(const TableLayout& layout) : layout_(layout), columns_(layout.inputs()) {}

  void add(std::span<const float> inputs, uint64_t line);
  // Whether the row says Total, or has no label, and holds the sums of the samples above it: all
  // of them, or those since the last such row.
  bool are_in(std::span<const std::string_view> cells, DecimalMark mark) const;
  void end_section();
  // Refuses one of the last few samples if it is the sum or the mean of those above it.
  void refuse_last_rows() const;

 private:
  struct Column {
    double sum = 0;
    double before_section = 0;
    double magnitude = 0;
    double squares = 0;
    float last = 0;
    float largest = 0;  // before the last
  };

  bool last_is_sum() const;
  bool last_is_mean() const;

  const TableLayout& layout_;
  std::vector<Column> columns_;
  uint64_t rows_ = 0;
  // The latest such sample.
  struct Summary {
    uint64_t row = 0;  // from 1
    uint64_t line = 0;
    std::string_view of;
  };
  std::optional<Summary> summary_;
};

}  // namespace sgang::engine
