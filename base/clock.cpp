#include "base/clock.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>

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

}  // namespace sgang
