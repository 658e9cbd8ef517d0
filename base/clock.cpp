#include "base/clock.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>

#include "base/text.h"

namespace sgang {

int poll_timeout(Clock::time_point deadline) {
  const auto left = std::clamp<Clock::duration>(deadline - Clock::now(), 0s, 1h);
  return static_cast<int>(std::chrono::ceil<Duration>(left).count());
}

int64_t unix_ms() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<Duration>(now).count();
}

std::string format_utc(int64_t ms) {
  const std::time_t seconds = ms / 1000;
  std::tm time{};
  ::gmtime_r(&seconds, &time);
  return fmt::format("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:03}Z", time.tm_year + 1900,
                     time.tm_mon + 1, time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec,
                     ms % 1000);
}

std::optional<int64_t> parse_utc(std::string_view text) {
  const auto skip = [&](std::string_view any_of) {
    const bool found = !text.empty() && any_of.find(text[0]) != std::string_view::npos;
    text.remove_prefix(found ? 1 : 0);
    return found;
  };
  bool valid = true;
  const auto digits = [&](size_t count, unsigned most) {
    const auto value = to_number<unsigned>(text.substr(0, count));
    valid &= text.size() >= count && value && *value <= most;
    text.remove_prefix(std::min(count, text.size()));
    return value.value_or(0);
  };
  const std::chrono::year year(static_cast<int>(digits(4, 9999)));
  const std::chrono::month month(skip("-") ? digits(2, 12) : 0);
  const std::chrono::year_month_day date(year, month,
                                         std::chrono::day(skip("-") ? digits(2, 31) : 0));
  Duration time = std::chrono::sys_days(date).time_since_epoch();
  if (skip("Tt ")) {
    time += 1h * digits(2, 23);
    if (skip(":")) time += 1min * digits(2, 59);
    if (skip(":")) time += 1s * digits(2, 60);
    if (skip(".,")) {
      for (int worth = 100; !text.empty() && text[0] >= '0' && text[0] <= '9'; worth /= 10) {
        time += 1ms * worth * digits(1, 9);
      }
    }
    const int sign = text.starts_with('-') ? -1 : 1;
    if (!skip("Zz") && skip("+-")) {
      time -= sign * 1h * digits(2, 23);
      if (skip(":") || !text.empty()) time -= sign * 1min * digits(2, 59);
    }
  }
  return valid && date.ok() && text.empty() ? std::optional(time.count()) : std::nullopt;
}

}  // namespace sgang
