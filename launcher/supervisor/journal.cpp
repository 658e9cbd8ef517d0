#include "launcher/supervisor/journal.h"

#include <fcntl.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {

Journal::Journal(store::Record record, uint64_t slurm_job, bool echo)
    : record_(std::move(record)),
      echo_(echo),
      status_(record_.status()),
      log_path_(store::log_path(record_, "sgang", ++status_.ledger.supervisors)),
      succession_(record_.succession(slurm_job)),
      request_(record_.request().value_or(store::Request{})),
      thread_([this] { work(); }) {
  status_.boot_id = store::boot_id();
}

Journal::~Journal() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Journal::note(const std::string& text) {
  status_.note(text);
  if (echo_) log_line("sgang: " + text);
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : split(text, '\n')) unlogged_ += store::stamp_line(line);
}

void Journal::publish() {
  status_.heartbeat_ms = unix_ms();
  std::optional<store::History> history = tally_.update(Clock::now());
  const std::scoped_lock lock(mutex_);
  unwritten_ = status_;
  if (history) unwritten_history_ = std::move(history);
  changed_.notify_all();
}

void Journal::flush() {
  publish();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !unwritten_ && !writing_; });
}

store::Request Journal::request() {
  const std::scoped_lock lock(mutex_);
  return request_;
}

bool Journal::replaced() const {
  std::error_code ignored;
  return fs::exists(succession_, ignored);
}

void Journal::work() {
  constexpr Duration request_interval = 250ms;
  bool warned = false;
  std::unique_lock lock(mutex_);
  while (!closing_ || unwritten_) {
    changed_.wait_for(lock, request_interval, [this] { return closing_ || unwritten_; });
    const std::optional<store::Status> status = std::exchange(unwritten_, std::nullopt);
    const std::optional<store::History> history = std::exchange(unwritten_history_, std::nullopt);
    const std::string lines = std::exchange(unlogged_, {});
    writing_ = true;
    lock.unlock();
    // Training goes on without its record, as when the home directory is over its quota.
    try {
      const bool silenced = replaced();
      if (!lines.empty() && !silenced) {
        write_fully(open_file(log_path_, O_WRONLY | O_CREAT | O_APPEND).get(), lines);
      }
      if (status && !silenced) {
        const bool last = status->state != store::State::Running;
        record_.save(*status, last ? Durability::synced : Durability::cached);
      }
      if (history && !silenced) record_.save(*history);
    } catch (const Error& error) {
      if (!std::exchange(warned, true)) log_line(fmt::format("sgang: warning: {}", error.what()));
    }
    const std::optional<store::Request> request = record_.request();
    lock.lock();
    if (request) request_ = *request;
    writing_ = false;
    changed_.notify_all();
  }
}

}  // namespace sgang::supervisor
