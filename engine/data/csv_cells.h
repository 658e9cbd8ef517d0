#pragma once

// What one cell of a table holds.

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace sgang::engine {

// The other of the two may mark thousands, as may a space or an apostrophe.
enum class DecimalMark : char { point = '.', comma = ',' };

std::optional<double> cell_number(std::string_view cell, DecimalMark mark);
// With either mark.
std::optional<double> cell_number(std::string_view cell);
std::string_view without_sign(std::string_view cell);

// In any case. The words are in lower case.
bool is_one_of(std::string_view cell, std::initializer_list<std::string_view> words);
// Empty, or one of the ways to write that there is no value.
bool is_missing(std::string_view cell);
// Neither a number nor missing.
bool is_name(std::string_view cell);
// As a row of sums is headed.
bool says_total(std::string_view cell);

}  // namespace sgang::engine
