#include "launcher/cli/table.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/text.h"
#include "launcher/report/figures.h"

namespace sgang::cli {
namespace {

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
}

std::string_view colour_of(const std::string& cell) {
  static const std::map<std::string, std::string_view> colours{
      {"Pending", "33"},   {"Running", "36"}, {"Restarting", "33"}, {"Suspended", "35"},
      {"Succeeded", "32"}, {"Failed", "31"},  {"Cancelled", "2"}};
  const auto found = colours.find(cell);
  return found != colours.end() ? found->second : "";
}

}  // namespace

bool is_screen(int fd) { return ::isatty(fd) != 0 && get_env("TERM") != "dumb"; }

std::string log_text(std::string_view line, int fd) {
  static const std::array terminals{false, ::isatty(STDOUT_FILENO) != 0,
                                    ::isatty(STDERR_FILENO) != 0};
  if (!terminals.at(fd)) return std::string(line);
  static const bool styled = !get_env("NO_COLOR");
  return report::printable(report::last_drawn(line), styled);
}

void print_table(Table table) {
  std::vector<size_t> widths(table.at(0).size());
  for (auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      if (!std::ranges::all_of(row[i], [](char c) { return c >= ' ' && c <= '~'; })) {
        row[i] = report::printable(row[i]);
      }
      widths[i] = std::max(widths[i], width_of(row[i]) + 2);
    }
  }
  const bool coloured = is_screen(STDOUT_FILENO) && !get_env("NO_COLOR");
  bool heading = std::ranges::none_of(table[0].at(0), [](char c) { return c >= 'a' && c <= 'z'; });
  std::string line;
  for (const auto& row : table) {
    line.clear();
    size_t gap = 0;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string& cell = row[i];
      const std::string_view colour = !coloured ? "" : heading ? "1" : colour_of(cell);
      if (!cell.empty()) line.append(std::exchange(gap, 0), ' ');
      colour.empty() ? line += cell : line += fmt::format("\033[{}m{}\033[0m", colour, cell);
      gap += widths[i] - width_of(cell);
    }
    fmt::print("{}\n", line);
    heading = false;
  }
}

}  // namespace sgang::cli
