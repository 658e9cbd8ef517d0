#include "launcher/store/output.h"

#include <poll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "launcher/store/log_spool.h"
#include "launcher/store/logs.h"

namespace sgang::store {
namespace {

constexpr size_t lines_kept = 10;
constexpr size_t longest_kept = 400;
constexpr size_t longest_line = size_t{64} << 10;

// A progress bar may draw over itself for hours and end no line, so now and then its last whole
// state is made the end of one. The last character may be half of a "\r\n".
void break_progress_bar(std::string& pending, Clock::time_point& due) {
  const size_t drawn =
      pending.size() < 2 ? std::string::npos : pending.rfind('\r', pending.size() - 2);
  if (drawn == 0 || drawn == std::string::npos || Clock::now() < due ||
      pending.find('\n', drawn) != std::string::npos || pending[drawn - 1] == '\n') {
    return;
  }
  pending[drawn] = '\n';
  due = Clock::now() + 10s;
}

}  // namespace

Output::Output(fs::path log, bool echo)
    : log_(std::move(log)), echo_(echo), thread_([this] { carry(); }) {}

Output::~Output() {
  handed_over();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  thread_.join();
}

std::map<int, int> Output::descriptors() const {
  return {{STDOUT_FILENO, pipes_[0].write.get()}, {STDERR_FILENO, pipes_[1].write.get()}};
}

void Output::handed_over() {
  for (process::Pipe& pipe : pipes_) pipe.write.reset();
}

std::vector<std::string> Output::last_lines() {
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, 200ms, [this] { return at_end_; });
  return {last_lines_.begin(), last_lines_.end()};
}

std::string Output::take_lines(std::string& pending, bool at_end) {
  std::string stamped;
  std::string_view rest = pending;
  const std::scoped_lock lock(mutex_);
  while (!rest.empty()) {
    const size_t end = rest.find('\n');
    if (end == std::string::npos && !at_end && rest.size() < longest_line) break;
    const std::string_view line = rest.substr(0, end);
    stamped += stamp_line(line);
    if (last_lines_.size() == lines_kept) last_lines_.pop_front();
    last_lines_.emplace_back(line.substr(0, longest_kept));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  pending.erase(0, pending.size() - rest.size());
  return stamped;
}

void Output::carry() {
  std::array<pollfd, 2> fds{{{pipes_[0].read.get(), POLLIN, 0}, {pipes_[1].read.get(), POLLIN, 0}}};
  std::array<std::string, 2> pending;
  std::vector<char> block(longest_line);
  Clock::time_point bar_due;
  while (fds[0].fd >= 0 || fds[1].fd >= 0) {
    if (::poll(fds.data(), fds.size(), 200) <= 0) {
      // Something that could not be killed may hold the pipes open.
      const std::scoped_lock lock(mutex_);
      if (closing_) break;
      continue;
    }
    std::string lines;
    for (size_t i = 0; i < fds.size(); ++i) {
      if (fds[i].revents == 0) continue;
      const ssize_t got = ::read(fds[i].fd, block.data(), block.size());
      const std::string_view bytes(block.data(), static_cast<size_t>(std::max<ssize_t>(got, 0)));
      if (echo_) write_fully(static_cast<int>(i) + 1, bytes);
      if (bytes.empty()) fds[i].fd = -1;
      break_progress_bar(pending[i] += bytes, bar_due);
      lines += take_lines(pending[i], bytes.empty());
    }
    spool_lines(log_, lines);
  }
  const std::scoped_lock lock(mutex_);
  at_end_ = true;
  ended_.notify_all();
}

}  // namespace sgang::store
