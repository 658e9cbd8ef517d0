#include "engine/capi/metrics.h"

#include <algorithm>
#include <cmath>

#include "engine/metrics/usage.h"

namespace sgang::capi {

void Metrics::begin_generation(bool leads, const std::string& directory, uint64_t step) {
  leads_ = leads;
  first_ = true;
  samples_ = 0;
  told_ = Clock::now();
  events_.reset();
  if (leads && !directory.empty())
    events_.emplace(fs::path(directory) / "events").start_at(step + 1);
}

void Metrics::stepped(uint64_t step, uint64_t samples, double loss, double lr) {
  if (!leads_) return;
  last_.step = step;
  // A step that a loss scaler skips may have no loss, and JSON has no word for that.
  if (std::isfinite(loss)) last_.loss = loss;
  if (std::isfinite(lr)) last_.lr = lr;
  samples_ += samples;
  const auto now = Clock::now();
  if (std::exchange(first_, false) || now - told_ > 100ms) flush();
}

void Metrics::flush() {
  if (samples_ == 0) return;
  const auto now = Clock::now();
  last_.samples_per_second =
      static_cast<double>(std::exchange(samples_, 0)) / to_seconds(now - std::exchange(told_, now));
  last_.total = std::max(last_.total, last_.step);
  last_.memory = engine::peak_memory();
  membership_.report(last_);
  // Often at first, and seldom in a long run.
  const bool due = now - recorded_ > std::min<Clock::duration>((now - started_) / 200, 10s);
  if (!events_ || (!due && last_.step != last_.total)) return;
  recorded_ = now;
  events_->add(last_.step, {{"train/loss", last_.loss},
                            {"train/learning_rate", last_.lr},
                            {"train/samples_per_second", last_.samples_per_second}});
}

void Metrics::figure(uint64_t step, std::string_view name, double value) {
  if (name == "total_steps") {
    last_.total = value > 0 && value < 1e18 ? static_cast<uint64_t>(value) : 0;
    return;
  }
  if (!leads_) return;
  const bool accuracy = name == "accuracy";
  if (accuracy && std::isfinite(value)) membership_.report(protocol::Evaluated{step, 0, value});
  if (events_) events_->add(step, {{accuracy ? "test/accuracy" : name, value}});
}

}  // namespace sgang::capi
