#include "launcher/job/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"

namespace sgang::spec {
namespace {

constexpr int64_t minute = 60;
constexpr int64_t hour = 60 * minute;
constexpr int64_t day = 24 * hour;
constexpr double longest_seconds = 3650.0 * day;

std::string plain_digits(std::string_view text) {
  std::string digits(trim(text));
  if (digits.starts_with('+')) digits.erase(0, 1);
  std::erase(digits, '_');
  return digits;
}

// Takes the leading run of `characters` off `text`, and the spaces after it.
std::string_view take(std::string_view& text, std::string_view characters) {
  const std::string_view run = text.substr(0, text.find_first_not_of(characters));
  text = trim(text.substr(run.size()));
  return run;
}

std::optional<double> seconds_with_units(std::string_view text) {
  static constexpr std::array<std::pair<std::string_view, int64_t>, 5> units{{
      {" s sec secs second seconds ", 1},
      {" m min mins minute minutes ", minute},
      {" h hr hrs hour hours ", hour},
      {" d day days ", day},
      {" w week weeks ", 7 * day},
  }};
  double total = 0;
  do {
    if (may_mark_thousands(text)) return std::nullopt;
    const auto amount = parse_real(take(text, "0123456789."));
    const std::string word = fmt::format(" {} ", take(text, "abcdefghijklmnopqrstuvwxyz"));
    const auto* const unit = std::ranges::find_if(
        units, [&](const auto& known) { return known.first.find(word) != std::string::npos; });
    if (!amount || unit == units.end()) return std::nullopt;
    total += *amount * static_cast<double>(unit->second);
  } while (!text.empty());
  return total;
}

// minutes:seconds, hours:minutes:seconds, days-hours, days-hours:minutes[:seconds].
std::optional<double> seconds_as_slurm(std::string text) {
  const size_t dash = text.find('-');
  const bool has_days = dash < text.find(':');
  if (has_days) text[dash] = ':';
  const std::vector<std::string> fields = split(text, ':');
  constexpr std::array<int64_t, 4> scale{day, hour, minute, 1};
  if (fields.size() < 2 || fields.size() > (has_days ? 4U : 3U)) return std::nullopt;
  size_t unit = has_days ? 0 : scale.size() - fields.size();
  double total = 0;
  for (const std::string& field : fields) {
    const auto amount = to_number<uint32_t>(field);
    if (!amount) return std::nullopt;
    total += static_cast<double>(*amount * scale[unit++]);
  }
  return total;
}

}  // namespace

std::optional<double> parse_real(std::string_view text) {
  const auto value = to_number<double>(plain_digits(text));
  return value && std::isfinite(*value) ? value : std::nullopt;
}

bool may_mark_thousands(std::string_view text) {
  const std::string plain = lower(plain_digits(text));
  std::string_view rest = plain;
  const std::vector<std::string> parts = split(take(rest, "0123456789."), '.');
  if (parts.size() < 2 || parts[0].empty() || parts[0].size() > 3 || parts[0][0] == '0' ||
      parts[1].size() != 3 || rest.starts_with('e')) {
    return false;
  }
  if (!rest.starts_with('g') && !rest.starts_with('t')) return true;
  // 1.500G may mean 1500G, which a node can have. 15.000G can only mean 15G.
  return rest[0] == 'g' && parts[0].size() == 1 && to_number<int>(parts[1]).value() % 250 != 125;
}

std::optional<uint64_t> parse_whole(std::string_view text) {
  if (const auto exact = to_number<uint64_t>(plain_digits(text))) return exact;
  if (may_mark_thousands(text)) return std::nullopt;
  const auto value = parse_real(text);
  if (!value || *value < 0 || *value > 0x1p53 || *value != std::floor(*value)) return std::nullopt;
  return static_cast<uint64_t>(*value);
}

std::optional<Mebibytes> parse_memory(std::string_view text) {
  if (may_mark_thousands(text)) return std::nullopt;
  const std::string lowered = lower(trim(text));
  std::string_view rest = lowered;
  const auto amount = parse_real(take(rest, "0123456789._"));
  if (!amount || rest.empty()) return std::nullopt;
  const size_t power = std::string_view("kmgt").find(rest[0]);
  const std::string_view tail = rest.substr(1);
  if (power == std::string::npos || !(tail.empty() || tail == "i" || tail == "b" || tail == "ib")) {
    return std::nullopt;
  }
  const double mebibytes = std::ceil(std::ldexp(*amount, 10 * (static_cast<int>(power) - 1)));
  if (mebibytes > 0x1p30) return std::nullopt;
  return Mebibytes{static_cast<uint64_t>(mebibytes)};
}

std::string format_memory(Mebibytes memory) {
  const auto count = static_cast<uint64_t>(memory);
  return count % 1024 == 0 ? fmt::format("{}Gi", count / 1024) : fmt::format("{}Mi", count);
}

std::optional<Seconds> parse_duration(std::string_view text) {
  const std::string lowered = lower(trim(text));
  auto seconds = seconds_with_units(lowered);
  if (!seconds) seconds = seconds_as_slurm(lowered);
  if (!seconds || *seconds > longest_seconds) return std::nullopt;
  // The slack keeps 1.1h, which is not exact in binary, from gaining a second.
  return Seconds(static_cast<int64_t>(std::ceil(*seconds - 1e-6)));
}

std::string format_duration(Seconds duration) {
  std::string text;
  int64_t left = duration.count();
  for (const auto& [size, unit] : {std::pair(day, 'd'), {hour, 'h'}, {minute, 'm'}, {1, 's'}}) {
    if (left >= size) text += fmt::format("{}{}", left / size, unit);
    left %= size;
  }
  return text.empty() ? "0s" : text;
}

std::string format_slurm_time(Seconds duration) {
  const int64_t s = duration.count();
  return fmt::format("{}{:02}:{:02}:{:02}", s >= day ? fmt::format("{}-", s / day) : "",
                     s % day / hour, s % hour / minute, s % minute);
}

}  // namespace sgang::spec
