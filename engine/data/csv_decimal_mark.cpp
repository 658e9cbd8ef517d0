#include "engine/data/csv_decimal_mark.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace sgang::engine {
namespace {

DecimalMark other_mark(DecimalMark mark) {
  return mark == DecimalMark::point ? DecimalMark::comma : DecimalMark::point;
}

}  // namespace

DecimalMarkFinder::DecimalMarkFinder(const TableLayout& layout, char separator)
    : layout_(layout), separator_(separator), columns_(layout.columns()) {}

void DecimalMarkFinder::note(size_t column, std::string_view cell, uint64_t line) {
  if (cell.size() < 2) return;
  const std::string_view number = without_sign(cell);
  size_t digits = 0;
  size_t marks = 0;
  size_t first = 0;
  size_t last = 0;
  for (size_t i = 0; i < number.size(); ++i) {
    digits += number[i] >= '0' && number[i] <= '9' ? 1 : 0;
    if (number[i] != '.' && number[i] != ',') continue;
    if (marks++ == 0) first = i;
    last = i;
  }
  if (marks == 0) {
    if (digits != number.size()) return;
    columns_[column].hundreds |= digits == 3 && number != "100";  // the top of a scale
    columns_[column].thousands |= digits > 3;
    return;
  }
  const auto mark = static_cast<DecimalMark>(number[last]);
  if (marks > 1) {
    return note_mark(column, cell, line, number[first] == number[last] ? other_mark(mark) : mark);
  }
  const bool may_group = digits + 1 == number.size() && last >= 1 && last <= 3 &&
                         number.size() - last == 4 && number[0] != '0';
  if (!may_group) return note_mark(column, cell, line, mark);
  Sighting& sighting = doubtful_[{column, mark}];
  if (sighting.count++ == 0) sighting = {std::string(cell), line, 1};
}

void DecimalMarkFinder::note_mark(size_t column, std::string_view cell, uint64_t line,
                                  DecimalMark mark) {
  if (shown_ != mark) {
    if (!cell_number(cell, mark)) return;
    if (shown_) {
      layout_.refuse(line, fmt::format("{} holds {}, but line {} has {}; use one decimal mark",
                                       layout_.column_text(column), quote(cell), first_shown_.line,
                                       quote(first_shown_.cell)));
    }
    shown_ = mark;
    first_shown_ = {std::string(cell), line};
  }
  columns_[column].shows_mark = true;
}

DecimalMark DecimalMarkFinder::mark(std::optional<DecimalMark> known) const {
  if (shown_ || known) return shown_ ? *shown_ : *known;
  const auto is_point = [](const auto& entry) { return entry.first.second == DecimalMark::point; };
  if (layout_.literal && std::ranges::any_of(doubtful_, is_point)) return DecimalMark::point;
  // Spreadsheets turn to semicolons where the comma is taken.
  return separator_ == ';' ? DecimalMark::comma : DecimalMark::point;
}

void DecimalMarkFinder::refuse_doubt(std::optional<DecimalMark> known) const {
  const bool settled = shown_ || known;
  for (const auto& [where, sighting] : doubtful_) {
    const auto [index, written] = where;
    const Column& column = columns_[index];
    if (layout_.literal && written == mark(known)) continue;
    // Among many true decimals, some would end in a zero and be written shorter.
    const bool doubt = written == mark(known)
                           ? column.hundreds && !column.thousands && !column.shows_mark &&
                                 (!settled || (sighting.count >= 3 && separator_ != ','))
                           : column.thousands || !settled;
    if (!doubt) continue;
    layout_.refuse(sighting.line,
                   fmt::format("the {} in {} may mark decimals or thousands; write the numbers of "
                               "{} without grouping, and not all with three decimals{}",
                               written == DecimalMark::point ? "point" : "comma",
                               quote(sighting.cell), layout_.column_text(index),
                               written == mark(known) || (!settled && written == DecimalMark::point)
                                   ? ", or set train.literal to true if it marks decimals"
                                   : ""));
  }
}

}  // namespace sgang::engine
