#include "engine/train/tasks.h"

namespace sgang::engine {

void TaskQueue::open_batch(const checkpoint::Progress& progress, size_t parts) {
  Position at = course_.position(progress);
  for (size_t i = 0; i < open_; ++i) at = course_.after(at);
  const size_t samples = course_.samples_at(at);
  parts = std::min(parts, samples);
  for (size_t part = 0; part < parts; ++part) to_do_.push_back({at, samples, part, parts});
  ++open_;
}

std::optional<Task> TaskQueue::assign(int worker) {
  if (to_do_.empty()) return std::nullopt;
  doing_[worker] = to_do_.front();
  to_do_.pop_front();
  return doing_[worker];
}

void TaskQueue::take_back(int worker) { to_do_.push_front(doing_.extract(worker).mapped()); }

void TaskQueue::finish(int worker, std::optional<uint64_t> step) {
  const Task task = doing_.extract(worker).mapped();
  if (step) committing_ = {task, *step};
}

void TaskQueue::confirm(uint64_t step) {
  if (!committing_) return;
  if (step >= committing_->second) {
    --open_;
  } else {
    to_do_.push_front(committing_->first);
  }
  committing_.reset();
}

void TaskQueue::recover(uint64_t step, bool whole_batches) {
  if (!whole_batches) return clear();
  confirm(step);
  while (!doing_.empty()) take_back(doing_.begin()->first);
}

void TaskQueue::clear() {
  to_do_.clear();
  doing_.clear();
  committing_.reset();
  open_ = 0;
}

}  // namespace sgang::engine
