#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "base/clock.h"

namespace sgang::cli {

// Rows of equally many cells.
using Table = std::vector<std::vector<std::string>>;

// On a terminal, a heading in capitals is bold and the states have colours.
void print_table(Table table);

// A terminal that takes escape sequences.
bool is_screen(int fd);

// A program's line as it may be written to that stream. On a terminal it can only colour itself,
// and anywhere else it is unchanged.
std::string log_text(std::string_view line, int fd = STDOUT_FILENO);

// "2030-01-31 23:59:59"
inline std::string short_time(int64_t ms) {
  return format_utc(ms).substr(0, 19).replace(10, 1, " ");
}

}  // namespace sgang::cli
