#pragma once

#include <deque>
#include <functional>
#include <future>
#include <mutex>

#include "base/file.h"

namespace sgang::engine {

using Scalars = std::vector<std::pair<std::string_view, double>>;

// Scalars in TensorBoard's format. A failure to write is a warning, and never stops training. Nor
// does a stalled file server, since a thread writes them, for which only the destructor waits.
class EventFile {
 public:
  explicit EventFile(fs::path directory) : directory_(std::move(directory)) {}

  // Begins a new file, since TensorBoard follows only the last by name, and has it forget what it
  // knows of this step and later ones.
  void start_at(uint64_t step);
  void add(uint64_t step, const Scalars& scalars);

 private:
  void open(int64_t now_ms);
  void write(uint64_t step, uint32_t field, const std::string& content);
  void append(std::string_view record);
  void queue(std::function<void()> work);
  void work_off();

  fs::path directory_;
  // The writer's alone.
  fs::path path_;
  Fd file_;
  off_t size_ = 0;
  std::mutex mutex_;
  std::deque<std::function<void()>> queued_;
  bool writing_ = false;
  std::future<void> writer_;  // last, so that it ends first
};

}  // namespace sgang::engine
