#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace sgang {

inline constexpr int exit_failure = 1;
inline constexpr int exit_bad_input = 2;
// EX_TEMPFAIL: the work is saved, and running it again continues it.
inline constexpr int exit_resumable = 75;

class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// Something that the user must change. Trying again would fail the same way.
class InputError : public Error {
 public:
  using Error::Error;
};

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

// Throws "<what>: <the system's cause>" for the call that just failed.
template <typename... Args>
[[noreturn]] void throw_errno(fmt::format_string<Args...> what, Args&&... args) {
  const int code = errno;
  throw Error("{}: {}", fmt::format(what, std::forward<Args>(args)...), errno_text(code));
}

}  // namespace sgang
