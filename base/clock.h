#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sgang {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;
using namespace std::chrono_literals;

inline double to_seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

// For poll(2): never negative, and rounded up so that the deadline has passed on waking.
int poll_timeout(Clock::time_point deadline);

// Milliseconds since 1970, for what is stored or compared between hosts.
int64_t unix_ms();
// "2030-01-31T23:59:59.123Z": of fixed width, so such times sort as text.
std::string format_utc(int64_t ms);
// The same, or with a space for the T, or cut short after the day, minute or second. It is in UTC
// unless it ends with an offset such as +02:00.
std::optional<int64_t> parse_utc(std::string_view text);

}  // namespace sgang
