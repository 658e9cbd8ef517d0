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

void Progress::hear(const Slot& slot, const protocol::Message& message) {
  store::Status& status = context_.status;
  std::visit(protocol::Overloaded{
                 [&](const protocol::Beat& beat) {
                   for (const protocol::GpuUse& use : beat.gpus) measured(use, slot.node());
                 },
                 [&](const protocol::Joined& news) { joined(news); },
                 [&](const protocol::Resumed& resumed) {
                   status.resumed_from = status.saved_step = status.step = resumed.step;
                   status.note(context_.now.unix_ms,
                               fmt::format("resumed from the checkpoint of step {}", resumed.step));
                   context_.status_changed = true;
                 },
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
  context_.status.step = joined.step;
  last_ = {worked_since_ = context_.now.time, joined.step};
  recent_steps_ = recent_seconds_ = loss_sum_ = rate_sum_ = reports_ = 0;
}

void Progress::stepped(const protocol::Stepped& stepped) {
  plot(stepped);
  measure_pace(stepped.step);
  store::Status& status = context_.status;
  status.step = stepped.step;
  status.total_steps = stepped.total;
  status.loss = stepped.loss;
  status.samples_per_second = stepped.samples_per_second;
  status.lr = stepped.lr;
  status.loss_scale = stepped.loss_scale;
  status.skipped_steps = stepped.skipped_steps;
  status.memory = stepped.memory;
  status.gpu_memory = stepped.gpu_memory;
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
  loss_sum_ += stepped.loss;
  rate_sum_ += stepped.samples_per_second;
  ++reports_;
  std::vector<store::History::Point>& points = history_.points;
  const int64_t time_ms = context_.now.unix_ms;
  if (!points.empty() && time_ms - points.back().time_ms < history_.interval_ms &&
      stepped.step != stepped.total) {
    return;
  }
  if (points.size() >= most_points) halve(history_);
  points.push_back({time_ms, stepped.step, loss_sum_ / reports_, rate_sum_ / reports_});
  loss_sum_ = rate_sum_ = reports_ = 0;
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
