#include "engine/data/csv_parser.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_classes.h"
#include "engine/data/csv_decimal_mark.h"
#include "engine/data/csv_label_check.h"
#include "engine/data/csv_rows.h"
#include "engine/data/csv_totals.h"
#include "engine/data/numbers.h"

namespace sgang::engine {
namespace {

using ColumnUse = TableLayout::Use;

// Calls `take` for each row below the header that starts within `limit` bytes.
void for_each_row(const TableLayout& layout, CsvRows& rows, uint64_t limit, const auto& take) {
  for (bool more = true; more && rows.next();) {
    if (rows.line() < layout.first_line || layout.repeats_header(rows.cells())) continue;
    const std::vector<std::string_view>& cells = rows.cells();
    size_t count = cells.size();
    while (count > layout.columns() && cells[count - 1].empty()) --count;
    if (count != layout.columns()) {
      rows.refuse(fmt::format(
          "this row has {}, and the table has {}{}", counted(count, "column"), layout.columns(),
          count == 1 ? fmt::format("; remove {} if it is a note", quote(cells[0])) : ""));
    }
    take(cells);
    more = rows.bytes_read() < limit;
  }
}

// The first pass finds the decimal mark, and whether labels are names. Any row may decide those.
class TableParser {
 public:
  TableParser(const TableLayout& layout, size_t classes, const TableReading* training,
              uint64_t limit)
      : layout_(layout),
        classes_(classes),
        limit_(limit),
        is_test_(training != nullptr),
        counts_(layout.columns()),
        rows_(layout.path),
        names_(layout, classes, training != nullptr ? &training->classes : nullptr),
        totals_(layout) {
    CsvRows rows(layout.path);
    DecimalMarkFinder marks(layout, rows.separator());
    named_ = training != nullptr && !training->classes.empty();
    for_each_row(layout, rows, limit, [&](const std::vector<std::string_view>& cells) {
      const std::string_view label = cells[layout.label];
      named_ = named_ ||
               (training == nullptr && is_name(label) && (layout.literal || !says_total(label)));
      for (size_t column = 0; column < layout.columns(); ++column) {
        if (layout.uses[column] == ColumnUse::input || (column == layout.label && !named_)) {
          marks.note(column, cells[column], rows.line());
        }
      }
    });
    const auto known = training != nullptr ? training->mark : std::nullopt;
    mark_ = marks.mark(known);
    if (limit == UINT64_MAX) marks.refuse_doubt(known);
    shows_mark_ = marks.has_marks();
  }

  TableReading parse(const auto& take) {
    uint64_t last_line = 0;
    for_each_row(layout_, rows_, limit_, [&](const std::vector<std::string_view>& cells) {
      const std::string_view label = cells[layout_.label];
      if (!layout_.literal && totals_.are_in(cells, mark_) && !names_.has(label))
        return totals_.end_section();
      read_inputs(cells, rows_.line() != last_line + 1);
      totals_.add(values_, rows_.line());
      last_line = rows_.line();
      take(values_, named_ ? names_.place_of(label, last_line) : numbered_class());
    });
    if (limit_ == UINT64_MAX && !layout_.literal) {
      totals_.refuse_last_rows();
      names_.refuse_strays(last_line);
    }
    return {shows_mark_ ? std::optional(mark_) : std::nullopt, names_.names()};
  }

 private:
  void read_inputs(const std::vector<std::string_view>& cells, bool after_break) {
    values_.clear();
    for (size_t column = 0; column < layout_.columns(); ++column) {
      const ColumnUse use = layout_.uses[column];
      if (use == ColumnUse::input) values_.push_back(static_cast<float>(number_in(column)));
      if (use == ColumnUse::gap && !cells[column].empty()) {
        refuse_cell(column, fmt::format("but is empty above; fill it in, or set {}",
                                        layout_.ignoring(column)));
      }
      if ((use == ColumnUse::counter || (use == ColumnUse::ignored && column == 0)) &&
          !layout_.literal && says_total(cells[column])) {
        refuse_cell(column, "so this row is no sample; remove it");
      }
      if (use == ColumnUse::counter && !is_test_) count(column, after_break);
    }
  }

  // The count may start again where two tables were joined.
  void count(size_t column, bool after_break) {
    const std::string_view cell = rows_.cells()[column];
    const auto now = to_number<uint64_t>(cell);
    const auto above = std::exchange(counts_[column], now);
    if (!above || now == *above + 1 || (now && after_break)) return;
    layout_.refuse_column(
        rows_.line(), column,
        fmt::format("seems to count the rows, but has {} after {}", quote(cell), *above));
  }

  std::string_view label_hint() const {
    return layout_.label_guessed
               ? "; the label is the last column, unless train.label names another"
               : "";
  }

  int32_t numbered_class() const {
    const double label = number_in(layout_.label);
    if (const std::string fault = label_fault(label, classes_); !fault.empty()) {
      rows_.refuse(fmt::format("{} has the label {}{}{}", layout_.column_text(layout_.label), label,
                               fault, label_hint()));
    }
    return static_cast<int32_t>(label);
  }

  [[noreturn]] void refuse_cell(size_t column, std::string_view cause) const {
    const std::string_view cell = rows_.cells()[column];
    rows_.refuse(fmt::format("{} {}", layout_.column_text(column),
                             cell.empty() ? "is empty; fill it in, or remove the row"
                                          : fmt::format("holds {}, {}", quote(cell), cause)));
  }

  double number_in(size_t column) const {
    const std::string_view cell = rows_.cells()[column];
    const auto value = cell_number(cell, mark_);
    if (value && std::isfinite(static_cast<float>(*value))) return *value;
    if (is_missing(cell)) refuse_cell(column, "a missing value; fill it in, or remove the row");
    if (value) refuse_cell(column, "which is infinite as a 32-bit float");
    if (says_total(cell)) refuse_cell(column, "so this row is no sample; remove it");
    if (column == layout_.label)
      refuse_cell(column, "which is not a number, as the training data's labels are");
    refuse_cell(
        column,
        fmt::format(
            "which is not a number; write a number for it, or set {} to leave the column out{}",
            layout_.ignoring(column), rows_.line() == layout_.first_line ? label_hint() : ""));
  }

  const TableLayout& layout_;
  size_t classes_;
  uint64_t limit_;
  bool is_test_;
  std::vector<std::optional<uint64_t>> counts_;  // by column, in the row above
  CsvRows rows_;
  ClassNames names_;
  Totals totals_;
  DecimalMark mark_ = DecimalMark::point;
  bool shows_mark_ = false;
  bool named_ = false;
  std::vector<float> values_;
};

}  // namespace

TableReading parse_table(const TableLayout& layout, size_t classes, const TableReading* training,
                         bool label_given, EntryWriter& writer) {
  LabelCheck label_check(layout, classes);
  TableReading reading = TableParser(layout, classes, training, UINT64_MAX)
                             .parse([&](std::span<const float> inputs, int32_t label) {
                               writer.write(inputs.data(), inputs.size_bytes());
                               writer.write(&label, sizeof label);
                               label_check.note(inputs, label);
                             });
  if (training == nullptr && !label_given) label_check.refuse_if_ambiguous(reading.classes.empty());
  return reading;
}

void check_table_start(const TableLayout& layout, size_t classes) {
  TableParser(layout, classes, nullptr, block_bytes).parse([](const auto&, int32_t) {});
}

}  // namespace sgang::engine
