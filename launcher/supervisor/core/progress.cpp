#include "launcher/supervisor/core/progress.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace sgang::supervisor {
namespace {

constexpr size_t most_points = 600;
constexpr size_t most_checkpoints = 200;
constexpr double pace_memory_seconds = 60;
constexpr int64_t gpu_lapse_ms = 60'000;

std::optional<double> mean(std::optional<double> one, std::optional<double> other) {
  return one && other ? std::optional((*one + *other) / 2) : std::nullopt;
}

void halve(store::History& history) {
  std::vector<store::History::Point> fewer;
  for (size_t i = 0; i + 1 < history.points.size(); i += 2) {
    const store::History::Point& first = history.points[i];
    store::History::Point& merged = fewer.emplace_back(history.points[i + 1]);
    // The two may lie on either side of a return to a checkpoint.
    if (merged.step <= first.step) continue;
    merged.loss = mean(first.loss, merged.loss);
    merged.samples_per_second = mean(first.samples_per_second, merged.samples_per_second);
  }
  history.points = std::move(fewer);
  history.interval_ms *= 2;
}

}  // namespace

void Progress::Mean::add(std::optional<double> value) {
  sum += value.value_or(0);
  count += value ? 1 : 0;
}

std::optional<double> Progress::Mean::take() {
  const Mean taken = std::exchange(*this, {});
  return taken.count > 0 ? std::optional(taken.sum / taken.count) : std::nullopt;
}

void Progress::hear(const Slot& slot, const protocol::Message& message) {
  store::Status& status = context_.status;
  std::visit(protocol::Overloaded{
                 [&](const protocol::Beat& beat) {
                   for (const protocol::GpuUse& use : beat.gpus) measured(use, slot.node());
                 },
                 [&](const protocol::Joined& news) { joined(news); },
                 [&](const protocol::Resumed& news) { resumed(news.step); },
                 [&](const protocol::Stepped& news) { stepped(news); },
                 [&](const protocol::Evaluated& result) {
                   worked_since_ = context_.now.time;
                   status.accuracy = result.accuracy;
                   context_.status_changed = true;
                 },
                 [&](const protocol::Saved& news) { saved(news.step); },
                 [](const auto&) {},
             },
             message);
}

void Progress::joined(const protocol::Joined& joined) {
  if (joined.generation <= generation_) return;
  generation_ = joined.generation;
  go_on_from(joined.step);
}

void Progress::go_on_from(uint64_t step) {
  context_.status.step = step;
  last_ = {worked_since_ = context_.now.time, step};
  recent_steps_ = recent_seconds_ = 0;
  loss_ = rate_ = {};
}

void Progress::resumed(uint64_t step) {
  store::Status& status = context_.status;
  status.resumed_from = status.saved_step = status.step = step;
  status.note(context_.now.unix_ms, fmt::format("resumed from the checkpoint of step {}", step));
  context_.status_changed = true;
}

void Progress::kept_loop_began(const protocol::LoopBegan& began) {
  store::Status& status = context_.status;
  go_on_from(began.step);
  status.total_steps = began.total;
  context_.status_changed = true;
  if (began.from_disk) return resumed(began.step);
  // A newer checkpoint would have been used, if it could be.
  if (status.saved_step > began.step) status.saved_step.reset();
  if (began.step > 0) context_.note(fmt::format("rescued step {}", began.step));
}

// Several agents may tell of checkpoints, in any order, and one may be of a loop that has ended.
void Progress::kept_loop_saved(const protocol::Saved& news) {
  const std::optional<uint64_t> loop =
      context_.state.loop ? context_.state.loop : context_.ledger().highest_loop;
  if ((!news.loop || news.loop == loop) && context_.status.saved_step < news.step) saved(news.step);
}

void Progress::stepped(const protocol::Stepped& stepped) {
  measure_pace(stepped.step);
  store::Status& status = context_.status;
  status.step = stepped.step;
  status.total_steps = stepped.total;
  status.loss = std::isnan(stepped.loss) ? std::nullopt : std::optional(stepped.loss);
  status.samples_per_second =
      stepped.samples_per_second > 0 ? std::optional(stepped.samples_per_second) : std::nullopt;
  status.lr = stepped.lr;
  status.loss_scale = stepped.loss_scale;
  status.skipped_steps = stepped.skipped_steps;
  status.memory = stepped.memory;
  status.gpu_memory = stepped.gpu_memory;
  plot(stepped);
}

void Progress::saved(uint64_t step) {
  store::Status& status = context_.status;
  status.saved_step = step;
  status.step = std::max(status.step, step);
  context_.status_changed = true;

  std::vector<uint64_t>& steps = history_.checkpoints;
  if (!steps.empty() && steps.back() == step) return;
  if (steps.size() >= most_checkpoints) {
    std::erase_if(steps, [odd = false](uint64_t) mutable { return odd = !odd; });
  }
  steps.push_back(step);
  history_changed_ = true;
}

void Progress::measure_pace(uint64_t step) {
  const Time now = context_.now.time;
  if (last_ && step > last_->step) {
    const auto steps = static_cast<double>(step - last_->step);
    store::Ledger& ledger = context_.ledger();
    // A step that is taken again after a return to a checkpoint has been counted once.
    const uint64_t fresh = step - std::clamp(ledger.highest_step, last_->step, step);
    ledger.useful_steps += fresh;
    ledger.useful_seconds += to_seconds(now - worked_since_) * static_cast<double>(fresh) / steps;

    const double seconds = to_seconds(now - last_->time);
    const double fading = std::exp(-seconds / pace_memory_seconds);
    recent_steps_ = recent_steps_ * fading + steps;
    recent_seconds_ = recent_seconds_ * fading + seconds;
    if (recent_seconds_ > 0) context_.status.steps_per_second = recent_steps_ / recent_seconds_;
  }
  last_ = {worked_since_ = now, step};
}

void Progress::plot(const protocol::Stepped& stepped) {
  loss_.add(context_.status.loss);
  rate_.add(context_.status.samples_per_second);
  std::vector<store::History::Point>& points = history_.points;
  const int64_t time_ms = context_.now.unix_ms;
  if (!points.empty() && time_ms - points.back().time_ms < history_.interval_ms &&
      stepped.step != stepped.total) {
    return;
  }
  if (points.size() >= most_points) halve(history_);
  points.push_back({time_ms, stepped.step, loss_.take(), rate_.take()});
  history_changed_ = true;
}

void Progress::measured(const protocol::GpuUse& use, const std::string& node) {
  gpus_[node + ' ' + use.uuid] = {node,
                                  use.uuid,
                                  use.name,
                                  use.utilization,
                                  use.memory_used,
                                  use.memory_total,
                                  context_.now.unix_ms};
}

void Progress::update() {
  store::Status& status = context_.status;
  const Time now = context_.now.time;
  status.ledger.allocated_seconds += to_seconds(now - std::exchange(counted_, now));
  std::erase_if(gpus_, [oldest = context_.now.unix_ms - gpu_lapse_ms](const auto& gpu) {
    return gpu.second.time_ms < oldest;
  });
  status.gpus.clear();
  for (const auto& [key, gpu] : gpus_) status.gpus.push_back(gpu);
}

std::optional<store::History> Progress::take_history() {
  return std::exchange(history_changed_, false) ? std::optional(history_) : std::nullopt;
}

}  // namespace sgang::supervisor
