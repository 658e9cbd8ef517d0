#include "launcher/cli/progress.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/text.h"
#include "launcher/cli/table.h"
#include "launcher/process/process.h"
#include "launcher/report/figures.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::cli {
namespace {

constexpr std::string_view erase_line = "\r\033[K";

std::string progress_text(const store::Record& record, const store::Status& status) {
  const int64_t since = report::started_ms(status).value_or(record.submitted_ms());
  const std::string elapsed = report::brief_duration(static_cast<double>(unix_ms() - since) / 1000);
  const uint64_t total = status.total_steps.value_or(0);
  if (status.state != store::State::Running || total == 0) {
    std::string why = describe_wait(status);
    if (why.empty()) why = split(status.reason, '\n').front();
    return fmt::format("{}: {} {}  {}", record.name(), store::name_of(status.state), elapsed, why);
  }
  constexpr size_t bar = 16;
  const double done = std::min(static_cast<double>(status.step) / static_cast<double>(total), 1.0);
  std::string text =
      fmt::format("[{:<{}}] step {}/{}", std::string(static_cast<size_t>(done * bar), '#'), bar,
                  status.step, total);
  if (const auto left = report::seconds_left(status)) {
    text += fmt::format("  {} left", report::brief_duration(*left));
  }
  if (status.loss) text += fmt::format("  loss {:.4f}", *status.loss);
  if (status.samples_per_second)
    text += fmt::format("  {} samples/s", report::brief_rate(*status.samples_per_second));
  return text;
}

// Takes the place of standard output and error for as long as it lives, and passes on what comes.
class Relay {
 public:
  explicit Relay(store::Record record) : record_(std::move(record)) {
    std::fflush(stdout);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(pipe_.write.get(), stream);
    // The keeper's signals must not be delivered to this thread.
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() {
    ::dup2(out_.get(), STDOUT_FILENO);
    ::dup2(err_.get(), STDERR_FILENO);
  }

 private:
  void run(const std::stop_token& stop) {
    std::array<char, 16384> block{};
    bool mid_line = false;
    for (;;) {
      const bool last = stop.stop_requested();
      pollfd input{pipe_.read.get(), POLLIN, 0};
      if (::poll(&input, 1, last ? 0 : 100) > 0) {
        const ssize_t got = ::read(input.fd, block.data(), block.size());
        if (got <= 0) return;
        line_.hide();
        write_fully(err_.get(), {block.data(), static_cast<size_t>(got)});
        mid_line = block[got - 1] != '\n';
      } else if (last) {
        return;
      }
      if (!mid_line) show();
    }
  }

  void show() {
    if (Clock::now() >= next_read_) {
      next_read_ = Clock::now() + 250ms;
      try {
        status_ = record_.status();
      } catch (const Error&) {
        return;
      }
    }
    line_.show(record_, status_);
  }

  store::Record record_;
  store::Status status_;
  Clock::time_point next_read_;
  ProgressLine line_;
  Fd out_{::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3)};
  Fd err_{::fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3)};
  process::Pipe pipe_;
  std::jthread thread_;
};

}  // namespace

// With standard output in a pipe, as to tee, lines would reach the terminal behind our back.
ProgressLine::ProgressLine() {
  if (is_screen(STDOUT_FILENO) && is_screen(STDERR_FILENO)) {
    screen_.reset(::fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3));
  }
}

void ProgressLine::show(const store::Record& record, const store::Status& status) {
  // A job in the background would draw over the shell's prompt.
  if (!screen_ || ::tcgetpgrp(screen_.get()) != ::getpgrp()) return;
  winsize size{};
  ::ioctl(screen_.get(), TIOCGWINSZ, &size);
  // A line that wraps cannot be erased.
  std::string text = report::printable(trim(progress_text(record, status)))
                         .substr(0, (size.ws_col > 0 ? size.ws_col : 80) - 1);
  if (text != shown_) write_fully(screen_.get(), fmt::format("{}{}", erase_line, text));
  shown_ = std::move(text);
}

void ProgressLine::hide() {
  if (!std::exchange(shown_, "").empty()) write_fully(screen_.get(), erase_line);
}

std::string describe_wait(const store::Status& status) {
  const store::SlurmView& slurm = status.slurm;
  if (slurm.waits_for.empty() || slurm.waits_for == "None") return "";
  const std::string meaning = report::explain_wait(slurm.waits_for);
  std::string text = meaning.empty() ? slurm.waits_for : slurm.waits_for + ": " + meaning;
  if (slurm.expected_start_ms)
    text += "; it may start at " + short_time(*slurm.expected_start_ms) + " UTC";
  return text;
}

int keep_in_foreground(const store::Record& record) {
  if (!ProgressLine().live()) return supervisor::keep(record);
  // A program with no steps to show has its output passed on untouched, as under srun.
  const spec::JobSpec job = record.submission().job;
  if (!job.takes_steps() || spec::find_option(job.srun, "pty") != nullptr) {
    return supervisor::keep(record);
  }
  const Relay relay(record);
  return supervisor::keep(record);
}

}  // namespace sgang::cli
