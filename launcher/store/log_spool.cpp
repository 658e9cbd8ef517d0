#include "launcher/store/log_spool.h"

#include <fcntl.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "base/outage.h"
#include "base/text.h"
#include "launcher/store/logs.h"

namespace sgang::store {
namespace {

// Lines on their way into one file.
struct Backlog {
  std::string lines;
  // Where they belong, once a write has been tried. Some may be there, and are not to be repeated.
  std::optional<off_t> start;

  // Closed each time, since that is when NFS shows the lines to other hosts, and reports a failure.
  void write_to(const fs::path& path) {
    Fd file = open_file(path, O_WRONLY | O_CREAT | (start ? 0 : O_APPEND));
    const off_t at = ::lseek(file.get(), start.value_or(0), start ? SEEK_SET : SEEK_END);
    if (at >= 0) start = at;
    if (at < 0 || !write_fully(file.get(), lines) || ::close(file.release()) != 0)
      throw_errno("cannot write {}", path.native());
  }
};

class Spool {
 public:
  Spool() = default;
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool() {
    flush();
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
    // Slurm has this open already, and `sgang logs` shows it.
    for (const auto& [path, backlog] : unwritten_)
      log_line(fmt::format("sgang: the last lines of {}:\n{}", path.native(), trim(backlog.lines)));
  }

  void add(const fs::path& log, std::string_view lines) {
    constexpr size_t most_bytes = size_t{64} << 20;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return bytes_ < most_bytes || given_up_; });
    if (bytes_ >= most_bytes) {
      dropped_[log] += static_cast<size_t>(std::ranges::count(lines, '\n'));
      return;
    }
    std::string& queued = queued_[log];
    const size_t before = queued.size();
    if (const auto lost = dropped_.extract(log)) {
      queued += stamp_line(
          fmt::format("sgang: {} could not be written here", counted(lost.mapped(), "line")));
    }
    bytes_ += (queued += lines).size() - before;
    changed_.notify_all();
  }

  void flush() {
    std::unique_lock lock(mutex_);
    // Even after giving up, there is one more try.
    const uint64_t enough = rounds_ + 2;
    changed_.wait(lock, [&] { return bytes_ == 0 || (given_up_ && rounds_ >= enough); });
  }

 private:
  void work() {
    constexpr Duration retry_interval = 200ms;
    std::optional<Clock::time_point> failing_since;
    std::unique_lock lock(mutex_);
    while (!closing_) {
      for (auto& [path, lines] : std::exchange(queued_, {})) unwritten_[path].lines += lines;
      lock.unlock();
      size_t written = 0;
      std::string cause;
      for (auto at = unwritten_.begin(); at != unwritten_.end();) {
        try {
          at->second.write_to(at->first);
          written += at->second.lines.size();
          at = unwritten_.erase(at);
        } catch (const Error& error) {
          cause = error.what();
          ++at;
        }
      }
      const auto now = Clock::now();
      failing_since = cause.empty() ? std::nullopt : std::optional(failing_since.value_or(now));
      const bool too_long = failing_since && now - *failing_since >= longest_outage();
      lock.lock();
      if (!std::exchange(given_up_, too_long) && too_long)
        log_line(fmt::format("sgang: warning: {}; the lines are kept in memory", cause));
      bytes_ -= written;
      ++rounds_;
      changed_.notify_all();
      if (failing_since) {
        changed_.wait_for(lock, retry_interval, [this] { return closing_; });
      } else {
        changed_.wait(lock, [this] { return closing_ || !queued_.empty(); });
      }
    }
  }

  std::map<fs::path, Backlog> unwritten_;  // the thread's alone

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  std::map<fs::path, std::string> queued_;
  std::map<fs::path, size_t> dropped_;
  size_t bytes_ = 0;  // queued or unwritten
  uint64_t rounds_ = 0;
  bool given_up_ = false;
  bool closing_ = false;
  std::thread thread_{[this] { work(); }};
};

Spool& spool() {
  static Spool one;
  return one;
}

}  // namespace

void spool_lines(const fs::path& log, std::string_view lines) {
  if (!lines.empty()) spool().add(log, lines);
}

void flush_spool() { spool().flush(); }

}  // namespace sgang::store
