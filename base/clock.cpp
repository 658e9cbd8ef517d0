#include "base/clock.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <cstring>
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
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(static_cast<std::time_t>(ms / 1000)),
                     ms % 1000);
}

std::optional<int64_t> parse_utc(std::string_view text) {
  const std::string terminated(text);
  const char* at = terminated.c_str();
  std::tm time{};
  const auto take = [&](const char* format) {
    const char* const end = ::strptime(at, format, &time);
    if (end != nullptr) at = end;
    return end != nullptr;
  };
  // strptime() would also take a year of two digits.
  if (text.find('-') != 4 || !take("%F")) return std::nullopt;
  int ms = 0;
  if (take("T%H") || take("t%H") || (*at == ' ' && take("%H"))) {
    if (take(":%M") && take(":%S") && (take(".") || take(","))) {
      // It has no format for a fraction of a second.
      std::string fraction(at, std::strspn(at, "0123456789"));
      at += fraction.size();
      fraction.resize(3, '0');
      ms = to_number<int>(fraction).value_or(0);
    }
    if (!take("z")) take("%z");
  }
  const std::chrono::seconds offset(time.tm_gmtoff);
  const auto date = std::chrono::year(time.tm_year + 1900) / (time.tm_mon + 1) / time.tm_mday;
  if (at != terminated.c_str() + text.size() || !date.ok() || std::chrono::abs(offset) >= 24h) {
    return std::nullopt;
  }
  return (::timegm(&time) - offset.count()) * 1000 + ms;
}

}  // namespace sgang
