#pragma once

#include "launcher/supervisor/core/context.h"
#include "launcher/supervisor/core/slots.h"

namespace sgang::supervisor {

// Keeps what the ranks report of their training in the status: the step, the last checkpoint, the
// pace, what became of the job's time, its GPUs' use, and the history that is plotted.
class Progress {
 public:
  Progress(Context& context, store::History history)
      : context_(context), history_(std::move(history)), counted_(context.now.time) {}

  // Before the message has had any other effect.
  void hear(const Slot& slot, const protocol::Message& message);
  void kept_loop_began(const protocol::LoopBegan& began);
  void kept_loop_saved(const protocol::Saved& news);
  // Brings the status up to date.
  void update();
  // The history, if it has changed since the last call.
  std::optional<store::History> take_history();

 private:
  struct Position {
    Time time;
    uint64_t step = 0;
  };

  // Of the values that are known.
  struct Mean {
    double sum = 0;
    int count = 0;

    void add(std::optional<double> value);
    std::optional<double> take();
  };

  void joined(const protocol::Joined& joined);
  void go_on_from(uint64_t step);
  void resumed(uint64_t step);
  void stepped(const protocol::Stepped& stepped);
  void saved(uint64_t step);
  void measure_pace(uint64_t step);
  void plot(const protocol::Stepped& stepped);
  void measured(const protocol::GpuUse& use, const std::string& node);

  Context& context_;
  store::History history_;
  bool history_changed_ = false;
  Time counted_;
  uint64_t generation_ = 0;
  std::optional<Position> last_;
  Time worked_since_;  // the last step or evaluation
  // Sums in which the past fades.
  double recent_steps_ = 0;
  double recent_seconds_ = 0;
  // Since the last point.
  Mean loss_;
  Mean rate_;
  std::map<std::string, store::GpuStatus> gpus_;  // by node and uuid
};

}  // namespace sgang::supervisor
