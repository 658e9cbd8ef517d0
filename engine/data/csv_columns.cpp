#include "engine/data/csv_columns.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "engine/data/csv_cells.h"

namespace sgang::engine {
namespace {

bool names_a_counter(std::string_view name) {
  std::string word(name.substr(0, 24));
  std::erase_if(word, [](char c) { return c == ' ' || c == '.' || c == '_'; });
  return is_one_of(
      word,
      {"#",         "№",        "n°",       "nº",    "no",     "nr",  "row",    "rowno", "rownum",
       "rownumber", "rownames", "rowindex", "rowid", "userid", "sno", "slno",   "srno",  "serial",
       "serialno",  "sample",   "sampleno", "case",  "caseno", "obs", "record", "序号"});
}

// What a column holds in the first rows.
struct ColumnSurvey {
  ColumnSurvey(const TableHead& head, size_t column) {
    const std::vector<std::string_view> cells = head.cells_down(column);
    rows = cells.size();
    distinct = std::set(cells.begin(), cells.end()).size();
    text = std::ranges::all_of(cells, is_name);
    uint64_t largest = 0;
    for (const std::string_view cell : cells) {
      const auto value = to_number<uint64_t>(cell);
      whole = whole && value;
      largest = std::max(largest, value.value_or(0));
    }
    counts = head.counts_up(column);
    from_start =
        counts ? is_one_of(cells[0], {"0", "1"}) : whole && distinct == rows && largest <= rows;
  }

  size_t rows = 0;
  size_t distinct = 0;
  bool text = false;
  bool whole = true;
  bool counts = false;
  bool from_start = false;  // the numbers of the rows, from 0 or 1, in any order
};

struct Verdict {
  TableLayout::Use use = TableLayout::Use::input;
  std::string_view doubt;  // why it may be no input
};

Verdict judge_column(const TableHead& head, const TableLayout& layout, size_t column,
                     bool leading) {
  using Use = TableLayout::Use;
  constexpr size_t beyond_chance = 10;
  const std::string_view name = head.header[column];
  const bool index = !layout.header.empty() && is_unnamed(name) &&
                     (leading || lower(name).starts_with("unnamed: 0"));
  // R calls them X when it reads them back.
  const bool from_r = leading && column > 0 && (name == "X" || name.starts_with("X."));
  const bool identifies = from_r || names_an_identifier(name) || names_a_counter(name);
  if (!index && !identifies && !leading) return {Use::input};

  const ColumnSurvey values(head, column);
  const bool all_differ = values.distinct == values.rows;
  const bool many = values.rows >= beyond_chance;
  if (index) {
    // An index keeps its numbers when rows are shuffled, left out or joined.
    if (values.counts ||
        (values.whole ? 3 * values.distinct >= values.rows : values.text && all_differ))
      return {Use::ignored};
    if (!values.text) return {.doubt = "has no name, but does not hold the numbers of the rows"};
  } else if (identifies) {
    if (values.counts) return {Use::counter};
    if (many && all_differ && values.text) return {Use::ignored};
    if (many && all_differ && values.whole)
      return {.doubt = "may only tell the rows apart, as no two are alike"};
    // pandas's reset_index gives these names, also after rows were drawn again or joined.
    if (many && leading && values.whole && 3 * values.distinct >= values.rows &&
        is_one_of(name, {"index", "level_0", "__index_level_0__"}))
      return {.doubt = "may hold the numbers that the rows once had"};
  } else if (many && values.from_start && all_differ) {
    return {.doubt = "counts the rows"};
  }
  return {Use::input};
}

}  // namespace

bool is_unnamed(std::string_view name) {
  return name.empty() || name.starts_with("...") || lower(name.substr(0, 9)) == "unnamed: ";
}

bool names_an_identifier(std::string_view name) {
  return is_one_of(name, {"id", "index", "idx", "uuid", "level_0", "__index_level_0__"}) ||
         name.ends_with("_id") || name.ends_with(" id") || name.ends_with("Id") ||
         name.ends_with("ID");
}

// With most of its cells empty, it can be neither an input nor the label.
void mark_remarks(const TableHead& head, TableLayout& layout) {
  for (size_t i = 0; i < layout.header.size(); ++i) {
    if (!is_one_of(layout.header[i],
                   {"comment", "comments", "description", "note", "notes", "remark", "remarks"}))
      continue;
    const std::vector<std::string_view> cells = head.cells_down(i);
    if (2 * cells.size() <= head.rows.size() &&
        std::ranges::none_of(cells,
                             [](std::string_view cell) { return cell_number(cell).has_value(); })) {
      layout.uses[i] = TableLayout::Use::ignored;
    }
  }
}

void mark_row_numbers(const TableHead& head, TableLayout& layout) {
  std::vector<std::pair<size_t, std::string_view>> doubts;
  size_t inputs = layout.inputs();
  bool leading = true;
  for (size_t i = 0; i < layout.columns() && inputs > 1; ++i) {
    TableLayout::Use& use = layout.uses[i];
    if (use == TableLayout::Use::input) {
      const Verdict verdict = judge_column(head, layout, i, leading);
      if (!verdict.doubt.empty()) doubts.emplace_back(i, verdict.doubt);
      use = verdict.use;
      inputs -= use == TableLayout::Use::input ? 0 : 1;
    }
    leading = leading && use != TableLayout::Use::input && use != TableLayout::Use::label;
  }
  if (doubts.empty()) return;
  // train.ignore ends all guessing, so this one message must cover every column.
  std::string cause(doubts[0].second);
  for (size_t i = 1; i < doubts.size(); ++i)
    cause += fmt::format(" (decide on {} too)", layout.column_text(doubts[i].first));
  layout.refuse_column(layout.first_line, doubts[0].first, cause);
}

void mark_as_in_training(const TableHead& head, const TableLayout& training, TableLayout& layout) {
  using Use = TableLayout::Use;
  std::unordered_map<std::string, Use> uses;
  for (size_t i = 0; i < training.columns(); ++i)
    uses.emplace(lower(training.header[i]), training.uses[i]);
  bool leading = true;
  for (size_t i = 0; i < layout.columns(); ++i) {
    Use& use = layout.uses[i];
    if (use == Use::input) {
      const auto same = uses.find(lower(layout.header[i]));
      if (same == uses.end()) {
        use = judge_column(head, layout, i, leading).use;
      } else if (same->second != Use::input && same->second != Use::label) {
        use = Use::ignored;
      }
    }
    leading = leading && use != Use::input && use != Use::label;
  }
}

}  // namespace sgang::engine
