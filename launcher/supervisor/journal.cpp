#include "launcher/supervisor/journal.h"

#include "base/error.h"
#include "base/outage.h"
#include "base/text.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/store/log_spool.h"
#include "launcher/store/logs.h"

namespace sgang::supervisor {

Journal::Journal(store::Record record, slurm::JobId id, uint64_t number, store::Request request,
                 Inbox& inbox)
    : record_(std::move(record)),
      id_(id),
      log_path_(store::log_path(record_, "sgang", number)),
      inbox_(inbox),
      request_(std::move(request)),
      thread_([this] { work(); }) {}

Journal::~Journal() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Journal::log(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : split(text, '\n')) unwritten_.lines += store::stamp_line(line);
}

void Journal::publish(store::Status status, std::optional<store::History> history, bool flush) {
  status.boot_id = store::boot_id();
  const std::scoped_lock lock(mutex_);
  unwritten_.status = std::move(status);
  if (history) unwritten_.history = std::move(history);
  unwritten_.flush |= flush;
  changed_.notify_all();
}

void Journal::check() {
  const std::scoped_lock lock(mutex_);
  const bool outage = failing_ || (busy_since_ && Clock::now() - *busy_since_ > 1s);
  if (std::exchange(outage_posted_, outage) != outage) inbox_.post(event::RecordOutage{outage});
}

void Journal::read_request() {
  const std::scoped_lock lock(mutex_);
  read_wanted_ = true;
  changed_.notify_all();
}

bool Journal::claimed() const {
  std::error_code ignored;
  return fs::exists(record_.succession(id_.number), ignored);
}

// Training goes on without its record, as when the home directory is over its quota.
bool Journal::write(Unwritten& unwritten) {
  try {
    if (!claimed()) {
      store::spool_lines(log_path_, std::exchange(unwritten.lines, {}));
      if (const auto& status = unwritten.status) {
        const bool last = status->state != store::State::Running;
        record_.save(*status, last ? Durability::synced : Durability::cached);
      }
      if (unwritten.history) record_.save(*unwritten.history);
      unwritten.status.reset();
      unwritten.history.reset();
    }
    failing_since_.reset();
    return true;
  } catch (const Error& error) {
    failing_since_ = failing_since_.value_or(Clock::now());
    if (Clock::now() - *failing_since_ < longest_outage()) return false;
    if (!std::exchange(warned_, true)) log_line(fmt::format("sgang: warning: {}", error.what()));
    return true;
  }
}

// A claim may be withdrawn. So while the ranks run, it counts only once the job has really moved.
void Journal::read(bool asked_for) {
  const auto has_moved = [this] {
    bool moved = false;
    // If the record cannot be read, it is read again in a moment.
    queue::failure_of([&] { moved = queue::batch_job(record_.origin()) != id_; });
    return moved;
  };
  if (!superseded_ && claimed() && (asked_for || has_moved())) {
    superseded_ = true;
    inbox_.post(event::Superseded{});
  }
  const store::Request request = record_.request().value_or(request_);
  if (std::exchange(request_, request) != request || asked_for)
    inbox_.post(event::RequestRead{request, asked_for});
}

void Journal::work() {
  constexpr Duration request_interval = 250ms;
  // What a write has failed for stays here, until it is written or there is something newer.
  Unwritten own;
  std::unique_lock lock(mutex_);
  while (!closing_ || unwritten_.status || failing_) {
    changed_.wait_for(lock, request_interval, [this] {
      return unwritten_.status || read_wanted_ || (closing_ && !failing_);
    });
    Unwritten newer = std::exchange(unwritten_, {});
    const bool asked_for = std::exchange(read_wanted_, false);
    busy_since_ = Clock::now();
    lock.unlock();

    if (newer.status) own.status = std::move(newer.status);
    if (newer.history) own.history = std::move(newer.history);
    own.lines += newer.lines;
    own.flush |= newer.flush;
    const bool done = write(own);
    if (done && std::exchange(own.flush, false)) {
      store::flush_spool();
      inbox_.post(event::Flushed{!own.status});
    }
    read(asked_for);

    lock.lock();
    busy_since_.reset();
    failing_ = !done;
  }
}

}  // namespace sgang::supervisor
