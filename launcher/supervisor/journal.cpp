#include "launcher/supervisor/journal.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/outage.h"
#include "base/text.h"
#include "launcher/store/log_spool.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {

Journal::Journal(store::Record record, uint64_t slurm_job, bool echo)
    : record_(std::move(record)),
      echo_(echo),
      status_(outlast_outage([this] { return record_.status(); })),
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
  status_.note(unix_ms(), text);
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
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !unwritten_ && !writing_ && !in_outage_; });
  }
  store::flush_spool();
}

bool Journal::in_outage() {
  const std::scoped_lock lock(mutex_);
  return in_outage_ || (writing_ && Clock::now() - writing_since_ > 1s);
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
  // What a write has failed for stays here, until it is written or there is something newer.
  std::optional<store::Status> status;
  std::optional<store::History> history;
  std::optional<Clock::time_point> failing_since;
  bool warned = false;
  std::unique_lock lock(mutex_);
  while (!closing_ || unwritten_ || in_outage_) {
    changed_.wait_for(lock, request_interval,
                      [this] { return unwritten_ || (closing_ && !in_outage_); });
    if (unwritten_) status = std::exchange(unwritten_, std::nullopt);
    if (unwritten_history_) history = std::exchange(unwritten_history_, std::nullopt);
    const std::string lines = std::exchange(unlogged_, {});
    writing_ = true;
    writing_since_ = Clock::now();
    lock.unlock();
    // Training goes on without its record, as when the home directory is over its quota.
    bool in_outage = false;
    try {
      if (!replaced()) {
        store::spool_lines(log_path_, lines);
        if (status) {
          const bool last = status->state != store::State::Running;
          record_.save(*status, last ? Durability::synced : Durability::cached);
        }
        if (history) record_.save(*history);
      }
      status.reset();
      history.reset();
      failing_since.reset();
    } catch (const Error& error) {
      failing_since = failing_since.value_or(Clock::now());
      in_outage = Clock::now() - *failing_since < longest_outage();
      if (!in_outage && !std::exchange(warned, true))
        log_line(fmt::format("sgang: warning: {}", error.what()));
    }
    const std::optional<store::Request> request = record_.request();
    lock.lock();
    if (request) request_ = *request;
    writing_ = false;
    in_outage_ = in_outage;
    changed_.notify_all();
  }
}

}  // namespace sgang::supervisor
