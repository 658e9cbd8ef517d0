#pragma once

#include <map>
#include <vector>

#include "engine/data/csv_cells.h"
#include "engine/data/csv_layout.h"

namespace sgang::engine {

// Finds a table's decimal mark. Most numbers show it, but 1.158 and 1,158 can be read both ways.
class DecimalMarkFinder {
 public:
  DecimalMarkFinder(const TableLayout& layout, char separator);

  // Refuses a number that shows another mark than an earlier one.
  void note(size_t column, std::string_view cell, uint64_t line);
  // `known` is the training table's, for a test table whose numbers do not show one.
  DecimalMark mark(std::optional<DecimalMark> known) const;
  // Once all are noted: refuses a number that could well have been meant the other way.
  void refuse_doubt(std::optional<DecimalMark> known) const;

  bool has_marks() const { return shown_ || !doubtful_.empty(); }

 private:
  struct Sighting {
    std::string cell;
    uint64_t line = 0;
    uint64_t count = 0;
  };
  // The other numbers of a column.
  struct Column {
    bool shows_mark = false;
    bool hundreds = false;   // such as 950, which is at home beside a grouped 1.158
    bool thousands = false;  // such as 1158, which is not
  };

  void note_mark(size_t column, std::string_view cell, uint64_t line, DecimalMark mark);

  const TableLayout& layout_;
  char separator_;
  std::vector<Column> columns_;
  std::optional<DecimalMark> shown_;
  Sighting first_shown_;
  std::map<std::pair<size_t, DecimalMark>, Sighting> doubtful_;  // by column and mark
};

}  // namespace sgang::engine
