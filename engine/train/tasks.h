#pragma once

#include <deque>
#include <map>

#include "engine/train/course.h"

namespace sgang::engine {

// One part of one batch, for a worker to compute.
struct Task {
  Position batch;
  uint64_t samples = 0;  // of the batch
  uint64_t part = 0;
  uint64_t parts = 1;

  Share share() const { return share_of(samples, parts, part); }
};

// The first parameter server's list of what is to do and who is doing it. It does no I/O.
//
// A step takes one batch. Asynchronous batches finish out of order, so a step's position says only
// how many have: the ones that are open here come after that many.
class TaskQueue {
 public:
  explicit TaskQueue(const Course& course) : course_(course) {}

  // Opens the next batch, in this many parts or one for each sample.
  void open_batch(const checkpoint::Progress& progress, size_t parts);
  size_t open_batches() const { return open_; }
  std::optional<Task> assign(int worker);
  const Task& task_of(int worker) const { return doing_.at(worker); }
  // The task is to do again, before any other.
  void take_back(int worker);
  // The task's gradient is in. With the batch's last, the batch is to become `step`.
  void finish(int worker, std::optional<uint64_t> step);
  // The ranks are at `step`. If that is short of what finish() was told, its task is to do again.
  void confirm(uint64_t step);
  // In a new generation. Parts of a batch are not kept, since their sum is not.
  void recover(uint64_t step, bool whole_batches);
  void clear();

 private:
  const Course& course_;
  std::deque<Task> to_do_;
  std::map<int, Task> doing_;
  std::optional<std::pair<Task, uint64_t>> committing_;
  size_t open_ = 0;
};

}  // namespace sgang::engine
