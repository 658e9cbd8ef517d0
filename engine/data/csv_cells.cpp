#include "engine/data/csv_cells.h"

#include <algorithm>
#include <string>

#include "base/text.h"

namespace sgang::engine {
namespace {

// Copies the digits at the start of `text` and takes them off it, with any marks that group them.
bool take_grouped_digits(std::string_view& text, DecimalMark mark, std::string& digits) {
  const auto take_run = [&] {
    const std::string_view run = text.substr(0, text.find_first_not_of("0123456789"));
    digits += run;
    text.remove_prefix(run.size());
    return run.size();
  };
  const bool zero_first = text.starts_with('0');
  size_t run = take_run();
  for (const std::string_view group :
       {mark == DecimalMark::point ? "," : ".", " ", "'", "\u00A0", "\u202F", "\u2009", "\u2019"}) {
    if (!text.starts_with(group)) continue;
    if (zero_first || run == 0 || run > 3) return false;
    while (text.starts_with(group)) {
      text.remove_prefix(group.size());
      run = take_run();
      // India groups by two above the thousands.
      if (run != 3 && (run != 2 || group != ",")) return false;
    }
    return run == 3 && (!text.starts_with('.') || mark == DecimalMark::point);
  }
  return true;
}

}  // namespace

std::string_view without_sign(std::string_view cell) {
  if (cell.starts_with('-') || cell.starts_with('+')) return cell.substr(1);
  return cell.starts_with("\u2212") ? cell.substr(3) : cell;
}

std::optional<double> cell_number(std::string_view cell, DecimalMark mark) {
  if (cell.size() == 1 && cell[0] >= '0' && cell[0] <= '9') return cell[0] - '0';
  if (mark == DecimalMark::point || cell.find('.') == std::string_view::npos) {
    if (const auto value = to_number<double>(cell)) return value;
  }
  if (is_one_of(cell, {"true", "false"})) return cell.size() == 4 ? 1 : 0;
  std::string_view rest = without_sign(cell);
  std::string plain = rest.size() == cell.size() || cell[0] == '+' ? "" : "-";
  if (rest.starts_with('-') || !take_grouped_digits(rest, mark, plain)) return std::nullopt;
  if (rest.starts_with(static_cast<char>(mark))) {
    plain += '.';
    rest.remove_prefix(1);
  }
  return to_number<double>(plain += rest);
}

std::optional<double> cell_number(std::string_view cell) {
  const auto value = cell_number(cell, DecimalMark::point);
  return value ? value : cell_number(cell, DecimalMark::comma);
}

bool is_one_of(std::string_view cell, std::initializer_list<std::string_view> words) {
  return cell.size() < 24 && std::ranges::find(words, lower(cell)) != words.end();
}

bool is_missing(std::string_view cell) {
  return is_one_of(cell, {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-", "\u2013",
                          "\u2014", "#ref!", "#div/0!", "#value!", "#name?", "#num!", "#null!"});
}

bool is_name(std::string_view cell) { return !cell_number(cell) && !is_missing(cell); }

bool says_total(std::string_view cell) {
  if (cell.ends_with(':')) cell.remove_suffix(1);
  // As Excel heads the total of one class.
  if (cell.ends_with(" Total") || cell.ends_with(" total") || cell.ends_with(" TOTAL")) return true;
  return is_one_of(cell, {"total", "totals", "subtotal", "sum", "summe", "gesamt", "totale",
                          "totaal", "Итого", "合计", "总计", "合計", "합계"});
}

}  // namespace sgang::engine
