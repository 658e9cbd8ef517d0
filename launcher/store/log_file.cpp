#include "launcher/store/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/clock.h"

namespace sgang::store {
namespace {

constexpr size_t time_width = std::string_view("2030-01-31T23:59:59.123Z").size();
constexpr off_t block_size = 16 << 10;
// More than Output writes as one line.
constexpr off_t widest_window = 256 << 10;

}  // namespace

void LogFile::refresh() {
  // Opened, since that is when NFS looks for new data.
  const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about{};
  if (::fstat(file.get(), &about) != 0) return;
  size_ = about.st_size;
  if (!stamped_) changed_ = format_utc(about.st_mtime * 1000 + about.st_mtim.tv_nsec / 1'000'000);
}

void LogFile::load(off_t from, off_t to) {
  if (from >= window_start_ && to <= window_start_ + std::ssize(window_)) return;
  const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  window_start_ = from;
  window_.resize(static_cast<size_t>(to - from));
  const ssize_t got = ::pread(file.get(), window_.data(), window_.size(), from);
  window_.resize(static_cast<size_t>(std::max<ssize_t>(got, 0)));
}

LogFile::Line LogFile::line(off_t start, off_t end) const {
  std::string_view text = std::string_view(window_).substr(start - window_start_, end - start);
  if (text.ends_with('\n')) text.remove_suffix(1);
  if (!stamped_ || text.size() <= time_width || text[time_width - 1] != 'Z') {
    return {start, end, changed_, text};
  }
  return {start, end, text.substr(0, time_width), text.substr(time_width + 1)};
}

std::optional<LogFile::Line> LogFile::at(off_t start) {
  if (start >= size_) return std::nullopt;
  // First in what is already loaded.
  for (const off_t reach : {off_t{0}, block_size, widest_window}) {
    load(start, std::min(start + reach, size_));
    const size_t found = window_.find('\n', start - window_start_);
    if (found != std::string::npos)
      return line(start, window_start_ + static_cast<off_t>(found) + 1);
  }
  if (window_start_ + std::ssize(window_) < start + widest_window) return std::nullopt;
  return line(start, start + widest_window);
}

off_t LogFile::start_before(off_t end) {
  off_t from = end;
  for (const off_t reach : {off_t{1}, block_size, widest_window}) {
    from = std::max<off_t>(end - reach, 0);
    load(from, end);
    const size_t found = std::string_view(window_).substr(0, end - window_start_).rfind('\n');
    if (found != std::string::npos) return window_start_ + static_cast<off_t>(found) + 1;
  }
  return from;
}

std::optional<LogFile::Line> LogFile::before(off_t end) {
  const off_t start = start_before(end - 1);
  // Its line break may lie just beyond the window, which is then still good for the lines before.
  load(start, end - 1);
  if (window_start_ + std::ssize(window_) < end - 1) return std::nullopt;
  return line(start, end);
}

off_t LogFile::end_of_lines() { return start_before(size_); }

off_t LogFile::first_since(std::string_view time) {
  off_t low = 0;
  for (off_t high = end_of_lines(); low < high;) {
    const auto middle = at(std::max(low, start_before(low + (high - low) / 2)));
    if (!middle) break;
    if (middle->time < time) {
      low = middle->end;
    } else {
      high = middle->start;
    }
  }
  return low;
}

}  // namespace sgang::store
