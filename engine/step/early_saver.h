#pragma once

#include <condition_variable>
#include <thread>

#include "engine/step/saver.h"

namespace sgang::engine {

// Holds a copy of the whole state while a program is away from its loop, as in an evaluation, and
// saves it from a thread of its own if the checkpoint cannot wait for the program's return.
class EarlySaver {
 public:
  struct Copy {
    checkpoint::Id id;
    checkpoint::Progress progress;
    Saver::Contents contents;  // its memory must stay as it is until cancel() or flush() returns
    Saver::Keep keep = Saver::Keep::previous;
    Clock::duration paused{};  // to make it
    Clock::time_point due;     // when to save it, if no stop comes first
  };

  // `stop_requested` is called from the thread.
  EarlySaver(Saver& saver, std::function<bool()> stop_requested)
      : saver_(saver), stop_requested_(std::move(stop_requested)) {}
  EarlySaver(const EarlySaver&) = delete;
  EarlySaver& operator=(const EarlySaver&) = delete;
  ~EarlySaver();

  void hold(Copy copy);
  // Drops the copy, or waits for its write if that has begun. Returns when a dropped one was due.
  std::optional<Clock::time_point> cancel();
  // Saves the copy now, if one is held, and waits for that.
  void flush();
  // The last that it has published.
  checkpoint::Id published() const;

 private:
  void watch();

  Saver& saver_;
  std::function<bool()> stop_requested_;

  mutable std::mutex mutex_;  // guards the next four
  std::optional<Copy> held_;
  checkpoint::Id published_;
  bool writing_ = false;
  bool closing_ = false;
  std::condition_variable changed_;
  std::thread thread_;  // from the first copy on
};

}  // namespace sgang::engine
