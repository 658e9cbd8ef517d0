#include "base/outage.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/text.h"

namespace sgang {

Duration longest_outage() {
  const auto given = to_number<uint32_t>(get_env("SGANG_OUTAGE_SECONDS").value_or(""));
  return std::chrono::seconds(given.value_or(30));
}

// By the text, since the cause may have passed through std::filesystem or dlopen.
bool may_be_outage(const std::exception& error) {
  constexpr std::array causes{EIO,    ESTALE,    EACCES,    EPERM,     EROFS,        ENOENT,
                              ENOSPC, EDQUOT,    ETIMEDOUT, ENOTCONN,  EHOSTDOWN,    EHOSTUNREACH,
                              EAGAIN, ESHUTDOWN, ENOLCK,    EREMOTEIO, ECONNABORTED, ENOTDIR};
  const std::string_view text = error.what();
  return std::ranges::any_of(causes, [&](int cause) {
    return text.find(": " + errno_text(cause)) != std::string_view::npos;
  });
}

bool Outage::wait(std::string_view cause) {
  const auto now = Clock::now();
  if (!deadline_) {
    deadline_ = now + patience_;
    if (patience_ > 0ms)
      log_line(fmt::format("{}; trying again for up to {:g} s", cause, to_seconds(patience_)));
  }
  if (now >= *deadline_) return false;
  std::this_thread::sleep_for(pause_);
  pause_ = std::min<Duration>(2 * pause_, 500ms);
  return true;
}

void require_reachable(const fs::path& path) {
  refresh_if_missing(path);
  // Opening a pipe would wait for its writer.
  open_file(path, O_RDONLY | O_NONBLOCK);
}

void read_inputs(const std::vector<fs::path>& inputs, const std::function<void()>& work) {
  const auto look = [&] {
    for (const fs::path& input : inputs) {
      require_reachable(input);
      // A directory may be listed while nothing in it can be looked at.
      if (!fs::is_directory(input)) continue;
      for (const std::string& name : list_directory(input)) {
        struct stat status{};
        if (::lstat((input / name).c_str(), &status) != 0 && errno != ENOENT)
          throw_errno("cannot open {}", (input / name).native());
      }
    }
  };
  outlast_outage([&] {
    look();
    try {
      work();
    } catch (const Error&) {
      look();
      throw;
    }
  });
}

void await_directory(const fs::path& path, Duration patience) {
  try {
    outlast_outage([&] { require_reachable(path); }, patience);
  } catch (const Unreachable&) {
    make_directories(path);
  }
}

void make_subdirectory(const fs::path& path) {
  if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST)
    throw_errno("cannot create the directory {}", path.native());
}

}  // namespace sgang
