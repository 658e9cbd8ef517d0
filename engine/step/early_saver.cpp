#include "engine/step/early_saver.h"

#include "base/text.h"

namespace sgang::engine {

EarlySaver::~EarlySaver() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void EarlySaver::hold(Copy copy) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { watch(); });
  held_ = std::move(copy);
  changed_.notify_all();
}

std::optional<Clock::time_point> EarlySaver::cancel() {
  std::unique_lock lock(mutex_);
  const std::optional<Copy> dropped = std::exchange(held_, std::nullopt);
  changed_.wait(lock, [this] { return !writing_; });
  return dropped ? std::optional(dropped->due) : std::nullopt;
}

void EarlySaver::flush() {
  std::unique_lock lock(mutex_);
  if (held_) held_->due = {};
  changed_.notify_all();
  changed_.wait(lock, [this] { return !held_ && !writing_; });
}

checkpoint::Id EarlySaver::published() const {
  const std::scoped_lock lock(mutex_);
  return published_;
}

void EarlySaver::watch() {
  // A stop may come from a signal handler, which cannot wake a thread.
  constexpr Duration poll_interval = 20ms;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    if (!held_) {
      changed_.wait(lock);
      continue;
    }
    if (Clock::now() < held_->due && !stop_requested_()) {
      changed_.wait_for(lock, poll_interval);
      continue;
    }
    const Copy copy = *std::move(held_);
    held_.reset();
    writing_ = true;
    lock.unlock();
    bool saved = false;
    try {
      saved = saver_.save_alone(copy.id, copy.progress, copy.contents, copy.keep, copy.paused);
    } catch (const std::exception& error) {
      log_line(fmt::format("warning: while saving step {}: {}", copy.id.step, error.what()));
    }
    lock.lock();
    if (saved) published_ = copy.id;
    writing_ = false;
    changed_.notify_all();
  }
}

}  // namespace sgang::engine
