#include "engine/data/csv_classes.h"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_cells.h"

namespace sgang::engine {
namespace {

icu::UnicodeString normalized(const icu::UnicodeString& text,
                              const icu::Normalizer2* (*form)(UErrorCode&)) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* const normalizer = form(status);
  if (status > U_ZERO_ERROR) throw Error("cannot start ICU: {}", u_errorName(status));
  return normalizer->normalize(text, status);
}

icu::UnicodeString from_utf8(std::string_view text) {
  return icu::UnicodeString::fromUTF8({text.data(), static_cast<int32_t>(text.size())});
}

std::string to_utf8(const icu::UnicodeString& text) {
  std::string bytes;
  return text.toUTF8String(bytes);
}

// One spelling for those that a spreadsheet shows alike.
std::string shown_name(std::string_view cell, bool literal) {
  icu::UnicodeString text = from_utf8(cell);
  if (!literal) text = normalized(text, icu::Normalizer2::getNFCInstance);
  return to_utf8(text.findAndReplace(u"\u00A0", u" "));
}

// Without case, width, a final period, and what separates words.
icu::UnicodeString folded_name(std::string_view name, bool with_accents) {
  if (const auto number = cell_number(name)) return from_utf8(fmt::format("number {}", *number));
  const icu::UnicodeString text =
      normalized(normalized(from_utf8(name), icu::Normalizer2::getNFKCCasefoldInstance),
                 icu::Normalizer2::getNFDInstance);
  icu::UnicodeString folded;
  for (int32_t i = 0; i < text.length(); ++i) {
    const char16_t c = text[i];
    const bool last = i + 1 == text.length();
    const bool separates = (u_isspace(c) != 0 || c == '_' || c == '-') && i > 0 && !last &&
                           (u_isdigit(text[i - 1]) == 0 || u_isdigit(text[i + 1]) == 0);
    const bool accent = !with_accents && c >= 0x300 && c < 0x370;
    const bool trails = last && (c == '.' || u_isspace(c) != 0);
    if (!separates && !accent && !trails) folded += c;
  }
  return folded;
}

// A letter more, less or other, or two that have changed places.
bool one_typo_apart(std::string_view first, std::string_view second) {
  const icu::UnicodeString a = from_utf8(first);
  const icu::UnicodeString b = from_utf8(second);
  const int32_t shorter = std::min(a.length(), b.length());
  int32_t start = 0;
  while (start < shorter && a[start] == b[start]) ++start;
  int32_t end = 0;
  while (start + end < shorter && a[a.length() - 1 - end] == b[b.length() - 1 - end]) ++end;
  const int32_t differing = std::max(a.length(), b.length()) - start - end;
  const bool swapped = differing == 2 && a.length() == b.length() && a[start] == b[start + 1] &&
                       a[start + 1] == b[start];
  // IIIB beside IIIA, or type D beside type A.
  const bool lettered = differing == 1 && end == 0 && start > 0 &&
                        (u_isalpha(a[start - 1]) == 0 ||
                         (u_isupper((a.length() > start ? a : b)[start]) != 0 &&
                          (u_islower(a[start - 1]) != 0 ||
                           first.find_first_not_of("IVX") >= static_cast<size_t>(start))));
  const bool numerals =
      (std::string(first) += second).find_first_not_of("IVX") == std::string::npos;
  if (lettered || numerals) return false;
  // In a shorter name, one character is most of the meaning.
  return shorter >= 3 && (differing == 1 || swapped);
}

// Y for yes, but not A for AB or C for Cl.
bool is_initial_of(std::string_view letter, std::string_view word) {
  return letter.size() == 1 && lower(letter) == lower(word.substr(0, 1)) &&
         (is_one_of(word, {"yes", "no"}) ||
          (word.size() >= 3 &&
           word.find_first_not_of("abcdefghijklmnopqrstuvwxyz", 1) == std::string_view::npos));
}

// Chords and genotypes, such as Cm7 or AaBb, are told apart by case.
bool is_notation(std::string_view name) {
  const std::string small = lower(name);
  if (std::ranges::count_if(small, [](char c) { return c >= 'a' && c <= 'z'; }) <= 2) return true;
  for (size_t i = 0; i < small.size(); i += 2) {
    if (small[i] != small[i + 1]) return false;
  }
  return true;
}

// Too short to be told from notation by their length.
bool is_short_word(std::string_view name) {
  return is_one_of(name, {"ja", "no", "ok", "on", "si", "up"});
}

// The initials of yes and no, true and false, or male and female.
bool are_two_answers(const std::set<std::string>& names) {
  using Names = std::set<std::string>;
  return names == Names{"n", "y"} || names == Names{"f", "t"} || names == Names{"f", "m"};
}

bool names_a_summary(std::string_view name) {
  if (name.ends_with('.') || name.ends_with(':')) name.remove_suffix(1);
  return is_one_of(
      name, {"all", "average", "avg", "count", "max", "maximum", "mean", "median", "min", "minimum",
             "mittelwert", "moyenne", "overall", "promedio", "sd", "std", "stdev"});
}

// classes.txt has a line for each.
bool is_one_line(std::string_view name) {
  const icu::UnicodeString text = from_utf8(name);
  for (int32_t i = 0; i < text.length(); ++i) {
    const uint32_t breaks = U_GC_CC_MASK | U_GC_ZL_MASK | U_GC_ZP_MASK;
    if (text[i] != '\t' && (U_GET_GC_MASK(text[i]) & breaks) != 0) return false;
  }
  return true;
}

}  // namespace

void ClassNames::refuse(const Class& one, std::string_view cause) const {
  layout_.refuse(one.line, fmt::format("{} holds {}, {}", layout_.column_text(layout_.label),
                                       quote(one.name), cause));
}

void ClassNames::refuse_spelling(const Class& one, const Class& other) const {
  refuse(one, fmt::format("and line {} has {}; spell one class one way, or set train.literal to "
                          "true if they are two",
                          other.line, quote(other.name)));
}

int32_t ClassNames::place_of(std::string_view cell, uint64_t line) {
  auto found = places_.find(std::string(cell));
  if (found == places_.end()) {
    const Class seen{std::string(cell), line};
    if (is_missing(cell)) refuse(seen, "a missing value; fill it in, or remove the row");
    if (cell.size() > 256) refuse(seen, "past the limit of 256 bytes for a name");
    if (!is_one_line(cell)) refuse(seen, "but a name has no line break or control character");
    const std::string name = shown_name(cell, layout_.literal);
    const auto same = places_.find(name);
    const int32_t place = same != places_.end() ? same->second : add(name, line);
    places_.emplace(name, place);
    found = places_.emplace(cell, place).first;
  }
  ++classes_[found->second].rows;
  return found->second;
}

int32_t ClassNames::add(std::string name, uint64_t line) {
  const auto place = static_cast<int32_t>(classes_.size());
  const Class& added = classes_.emplace_back(Class{std::move(name), line});
  if (known_ != nullptr) {
    if (std::ranges::binary_search(*known_, added.name)) return place;
    const auto meant = nearest(added.name, *known_);
    layout_.refuse(
        line, fmt::format("this is the class {}, which the training data has not{}",
                          quote(added.name), meant ? "; did you mean " + quote(*meant) + "?" : ""));
  }
  if (!layout_.literal) note_likeness(place);
  if (classes_.size() > most_) {
    refuse(added, fmt::format("which makes {} classes, but train.classes is {}; raise that",
                              most_ + 1, most_));
  }
  return place;
}

void ClassNames::note_likeness(int32_t place) {
  const Class& added = classes_[place];
  const icu::UnicodeString folded = folded_name(added.name, true);
  if (const auto [alike, is_new] = folded_.emplace(to_utf8(folded), place); !is_new) {
    const Class& other = classes_[alike->second];
    // Letters, such as A and a, do differ by case.
    if (folded.countChar32() > 2 &&
        !(lower(added.name) == lower(other.name) && is_notation(added.name)))
      refuse_spelling(added, other);
    pairs_.push_back({alike->second, place, 20});
  } else if (const auto [bare, is_first] =
                 unaccented_.emplace(to_utf8(folded_name(added.name, false)), place);
             !is_first) {
    pairs_.push_back({bare->second, place, 3});
  }
}

void ClassNames::refuse_typo(const Class& rare) const {
  // Names such as class10 and class11 are alike by design.
  if (rare.name.find_first_of("0123456789") != std::string::npos) return;
  for (const Class& other : classes_) {
    if (other.rows < (rare.rows == 1 ? 3 : 5 * rare.rows)) continue;
    if (is_initial_of(rare.name, other.name) || rare.name == other.name + 's' ||
        (rare.rows <= 3 && one_typo_apart(rare.name, other.name))) {
      refuse_spelling(rare, other);
    }
  }
}

void ClassNames::refuse_strays(uint64_t last_line) const {
  if (known_ != nullptr) return;
  std::set<std::string> folded;
  for (const auto& [name, place] : folded_) folded.insert(name);
  for (const auto& [first, second, ratio] : pairs_) {
    const auto [rare, common] =
        std::ranges::minmax(classes_[first], classes_[second], {}, &Class::rows);
    // Among very many classes, NO and No may be a molecule and an element.
    const bool plain = are_two_answers(folded) || (folded.size() <= 4 && is_short_word(rare.name) &&
                                                   is_short_word(common.name));
    if (plain || (rare.rows == 1 ? common.rows > 2 : ratio * rare.rows < common.rows))
      refuse_spelling(rare, common);
  }
  uint64_t rows = 0;
  size_t lone = 0;
  size_t numbers = 0;
  for (const Class& one : classes_) {
    rows += one.rows;
    lone += one.rows == 1 ? 1 : 0;
    numbers += is_name(one.name) ? 0 : one.rows;
  }
  constexpr size_t few = 10;
  // Where half of the rows are the only one of their class, such a row says nothing.
  const bool telling = 2 * lone < rows;
  for (const Class& one : classes_) {
    // Among very many classes, some are alike by chance.
    constexpr size_t most_compared = 100;
    if (one.rows != 1 && classes_.size() <= most_compared) refuse_typo(one);
    if (one.rows != 1) continue;
    // 3+ may be one of a few numbered classes, but O or x is not.
    const bool has_digit = one.name.find_first_of("0123456789") != std::string::npos;
    const bool odd = is_name(one.name) ? numbers > 0 && numbers + lone >= rows &&
                                             (telling || (!has_digit && numbers + 1 == rows))
                                       : telling && 2 * numbers < rows;
    const bool first = telling && layout_.header.empty() && one.line == layout_.first_line;
    if (first) {
      refuse(one,
             "as no other row does; if this is a header, set train.label to that name, and if it "
             "is a sample, add a header");
    }
    if (odd)
      refuse(one,
             "as no other row does, and the labels mix numbers and names; correct it, or set "
             "train.literal to true if it is a class");
    if (!telling) continue;
    if (says_total(one.name) || (names_a_summary(one.name) && last_line - one.line < few)) {
      refuse(one,
             "as no other row does; if the row sums the table up, remove it, and otherwise set "
             "train.literal to true");
    }
    if (lone <= few) refuse_typo(one);
  }
}

std::vector<std::string> ClassNames::names() const {
  std::vector<std::string> all;
  for (const Class& one : classes_) all.push_back(one.name);
  return all;
}

}  // namespace sgang::engine
