#include "engine/train/reporter.h"

#include <algorithm>

#include "base/text.h"
#include "engine/metrics/usage.h"

namespace sgang::engine {

double Reporter::Meter::take() {
  const double rate = static_cast<double>(samples) / to_seconds(Clock::now() - since);
  *this = {};
  return rate;
}

void Reporter::begin(int ranks, uint64_t step, uint64_t last_step) {
  first_of_generation_ = true;
  reported_ = logged_ = recorded_ = {};
  if (step >= last_step) {
    return log_line(fmt::format(
        "nothing is left to train at step {}; raise train.epochs or train.steps to go on", step));
  }
  log_line(fmt::format("training {} on {} from step {} to {}", config_.train.model.text(),
                       counted(ranks, "rank"), step, last_step));
  events_.start_at(step + 1);
}

void Reporter::stepped(const checkpoint::Progress& progress, uint64_t last_step, size_t samples,
                       const Score& score, double lr) {
  for (Meter* meter : {&reported_, &logged_, &recorded_}) meter->samples += samples;
  const auto count = static_cast<double>(samples);
  last_ = {.step = progress.step,
           .total = last_step,
           .loss = score.loss / count,
           .lr = lr,
           .loss_scale = progress.loss_scale,
           .skipped_steps = progress.skipped};
  accuracy_ = score.correct / count;
  tell(std::exchange(first_of_generation_, false) || progress.step == last_step);
}

// Often at first, and seldom in a long run.
void Reporter::tell(bool at_once) {
  const auto now = Clock::now();
  const auto due = [&](const Meter& meter, int share, Clock::duration least, Clock::duration most) {
    return meter.samples > 0 &&
           (at_once || now - meter.since > std::clamp((now - started_) / share, least, most));
  };
  const bool report = due(reported_, 1, 100ms, 100ms);
  const bool record = due(recorded_, 200, 50ms, 10s);
  const bool log = due(logged_, 10, 2s, 60s);
  if (!report && !record && !log) return;
  last_.memory = peak_memory();
  last_.gpu_memory = compute_.peak_bytes();
  const bool scaled = config_.train.precision == Precision::fp16;
  const auto mebibytes = [](uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };

  if (report) {
    last_.samples_per_second = reported_.take();
    membership_.report(last_);
  }
  if (record) {
    Scalars scalars{{"train/loss", last_.loss},
                    {"train/accuracy", accuracy_},
                    {"train/learning_rate", last_.lr},
                    {"train/samples_per_second", recorded_.take()},
                    {"memory/host_mib", mebibytes(last_.memory)}};
    if (scaled) scalars.emplace_back("train/loss_scale", last_.loss_scale);
    if (scaled) scalars.emplace_back("train/skipped_steps", last_.skipped_steps);
    if (last_.gpu_memory != 0) scalars.emplace_back("memory/gpu_mib", mebibytes(last_.gpu_memory));
    events_.add(last_.step, scalars);
  }
  if (!log) return;
  const double rate = logged_.take();
  std::string line = fmt::format(
      "step {}/{}: loss {:.4f}, {:.{}f} samples/s, accuracy {:.1f}%, lr {:.3g}", last_.step,
      last_.total, last_.loss, rate, rate < 100 ? 2 : 0, 100 * accuracy_, last_.lr);
  if (scaled)
    line += fmt::format(", loss scale {:g}, {} skipped", last_.loss_scale, last_.skipped_steps);
  line += fmt::format(", memory {:.0f} MiB", mebibytes(last_.memory));
  if (last_.gpu_memory != 0)
    line += fmt::format(" and {:.0f} on the GPU", mebibytes(last_.gpu_memory));
  log_line(line);
}

void Reporter::evaluated(const protocol::Evaluated& result) {
  membership_.report(result);
  events_.add(result.step, {{"test/loss", result.loss}, {"test/accuracy", result.accuracy}});
  log_line(fmt::format("step {}: test loss {:.4f}, test accuracy {:.2f}%", result.step, result.loss,
                       100 * result.accuracy));
}

void Reporter::end(std::string_view how, uint64_t step) {
  tell(true);
  log_line(fmt::format("{} at step {}", how, step));
}

}  // namespace sgang::engine
