#include "launcher/supervisor/input.h"

#include <fcntl.h>
#include <poll.h>

#include <array>
#include <climits>

namespace sgang::supervisor {

Input::Input(bool wanted) {
  if (!wanted) {
    source_ = open_file("/dev/null", O_RDONLY);
  } else if (::isatty(STDIN_FILENO) != 0) {
    process::Pipe pipe;
    source_ = std::move(pipe.read);
    sink_ = std::move(pipe.write);
  }
}

void Input::relay() {
  // In the background, reading would stop the supervisor.
  if (!sink_ || ::tcgetpgrp(STDIN_FILENO) != ::getpgrp()) return;
  std::array<pollfd, 2> fds{{{STDIN_FILENO, POLLIN, 0}, {sink_.get(), POLLOUT, 0}}};
  std::array<char, PIPE_BUF> block{};
  while (sink_ && ::poll(fds.data(), fds.size(), 0) == 2) {
    const ssize_t got = ::read(STDIN_FILENO, block.data(), block.size());
    if (got <= 0 || !write_fully(sink_.get(), {block.data(), static_cast<size_t>(got)}))
      sink_.reset();
  }
}

}  // namespace sgang::supervisor
