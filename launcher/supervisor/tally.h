#pragma once

#include "base/clock.h"
#include "comm/protocol/messages.h"
#include "launcher/store/status.h"

namespace sgang::supervisor {

// Keeps the figures that are only for people: the job's pace, what became of its time, its GPUs'
// use and the history that is plotted. Nothing is decided by them.
class Tally {
 public:
  Tally(store::Status& status, store::History history, Clock::time_point now)
      : status_(status), history_(std::move(history)), counted_(now) {}

  // Before the message has changed the status.
  void hear(const protocol::Message& message, const std::string& node, Clock::time_point now);
  // Brings the status up to date, and gives the history if that has changed.
  std::optional<store::History> update(Clock::time_point now);

 private:
  struct Position {
    Clock::time_point time;
    uint64_t step = 0;
  };

  void stepped(const protocol::Stepped& stepped, Clock::time_point now);
  void plot(const protocol::Stepped& stepped);
  void measured(const protocol::GpuUse& use, const std::string& node);

  store::Status& status_;
  store::History history_;
  bool history_changed_ = false;
  Clock::time_point counted_;
  uint64_t generation_ = 0;
  std::optional<Position> last_;
  Clock::time_point worked_since_;  // the last step or evaluation
  // Sums in which the past fades.
  double recent_steps_ = 0;
  double recent_seconds_ = 0;
  // Since the last point.
  double loss_sum_ = 0;
  double rate_sum_ = 0;
  int reports_ = 0;
};

}  // namespace sgang::supervisor
