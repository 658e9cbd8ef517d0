#pragma once

// Simulated time and chance. Nothing else in the simulation has either, so a seed replays exactly.

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <queue>
#include <vector>

namespace sgang::simulation {

using Ms = int64_t;

// SplitMix64. The standard distributions differ between libraries, and so would the schedules.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  int below(size_t count) { return static_cast<int>(((next() >> 32) * count) >> 32); }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool chance(int percent) { return below(100) < percent; }

 private:
  uint64_t state_;
};

class Scheduler {
 public:
  Ms now() const { return now_; }
  void after(Ms delay, std::function<void()> work);
  // Runs the next piece of work. False if there is none.
  bool step();
  uint64_t steps() const { return order_; }

 private:
  struct Entry {
    Ms time;
    uint32_t order;
    uint32_t place;  // in work_

    bool operator<(const Entry& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  Ms now_ = 0;
  uint32_t order_ = 0;
  std::priority_queue<Entry> due_;
  std::vector<std::function<void()>> work_;
  std::vector<uint32_t> free_;
};

// Runs blocking code, such as the real `sgang cancel`, on a stack of its own, while simulated time
// passes inside its calls.
class Fiber {
 public:
  Fiber(Scheduler& scheduler, std::function<void(Fiber&)> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // From inside.
  void sleep(Ms time);
  // From outside: its process has died, and it makes no more calls.
  void kill() { killed_ = true; }
  bool done() const { return done_; }

 private:
  struct Killed {};
  // The C++ runtime's list of the exceptions being handled, of which each stack needs its own.
  struct Exceptions {
    void* caught = nullptr;
    unsigned uncaught = 0;
  };

  static void enter();
  void resume();
  void yield();

  Scheduler& scheduler_;
  std::function<void(Fiber&)> body_;
  std::vector<char> stack_;
  ucontext_t own_{};
  ucontext_t caller_{};
  Exceptions exceptions_;
  const void* caller_stack_ = nullptr;
  size_t caller_stack_size_ = 0;
  std::exception_ptr error_;
  bool killed_ = false;
  bool done_ = false;
};

}  // namespace sgang::simulation
