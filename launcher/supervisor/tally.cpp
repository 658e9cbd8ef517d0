#include "launcher/supervisor/tally.h"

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

void Tally::hear(const protocol::Message& message, const std::string& node, Clock::time_point now) {
  std::visit(protocol::Overloaded{
                 [&](const protocol::Beat& beat) {
                   for (const protocol::GpuUse& use : beat.gpus) measured(use, node);
                 },
                 [&](const protocol::Joined& joined) {
                   if (joined.generation <= generation_) return;
                   generation_ = joined.generation;
                   last_ = {worked_since_ = now, joined.step};
                   recent_steps_ = recent_seconds_ = loss_sum_ = rate_sum_ = reports_ = 0;
                 },
                 [&](const protocol::Stepped& news) { stepped(news, now); },
                 [&](const protocol::Evaluated&) { worked_since_ = now; },
                 [&](const protocol::Saved& saved) {
                   std::vector<uint64_t>& steps = history_.checkpoints;
                   if (steps.size() >= most_checkpoints) {
                     std::erase_if(steps, [odd = false](uint64_t) mutable { return odd = !odd; });
                   }
                   steps.push_back(saved.step);
                   history_changed_ = true;
                 },
                 [](const auto&) {},
             },
             message);
}

void Tally::stepped(const protocol::Stepped& stepped, Clock::time_point now) {
  plot(stepped);
  if (last_ && stepped.step > last_->step) {
    const auto steps = static_cast<double>(stepped.step - last_->step);
    store::Ledger& ledger = status_.ledger;
    // A step that is taken again after a return to a checkpoint has been counted once.
    const uint64_t fresh =
        stepped.step - std::clamp(ledger.highest_step, last_->step, stepped.step);
    ledger.useful_steps += fresh;
    ledger.useful_seconds += to_seconds(now - worked_since_) * static_cast<double>(fresh) / steps;

    const double seconds = to_seconds(now - last_->time);
    const double fading = std::exp(-seconds / pace_memory_seconds);
    recent_steps_ = recent_steps_ * fading + steps;
    recent_seconds_ = recent_seconds_ * fading + seconds;
    if (recent_seconds_ > 0) status_.steps_per_second = recent_steps_ / recent_seconds_;
  }
  last_ = {worked_since_ = now, stepped.step};
}

void Tally::plot(const protocol::Stepped& stepped) {
  loss_sum_ += stepped.loss;
  rate_sum_ += stepped.samples_per_second;
  ++reports_;
  std::vector<store::History::Point>& points = history_.points;
  const int64_t time_ms = unix_ms();
  if (!points.empty() && time_ms - points.back().time_ms < history_.interval_ms &&
      stepped.step != stepped.total) {
    return;
  }
  if (points.size() >= most_points) halve(history_);
  points.push_back({time_ms, stepped.step, loss_sum_ / reports_, rate_sum_ / reports_});
  loss_sum_ = rate_sum_ = reports_ = 0;
  history_changed_ = true;
}

void Tally::measured(const protocol::GpuUse& use, const std::string& node) {
  std::vector<store::GpuStatus>& gpus = status_.gpus;
  const auto known = std::ranges::find(gpus, use.uuid, &store::GpuStatus::uuid);
  (known == gpus.end() ? gpus.emplace_back() : *known) = {
      node, use.uuid, use.name, use.utilization, use.memory_used, use.memory_total, unix_ms()};
}

std::optional<store::History> Tally::update(Clock::time_point now) {
  status_.ledger.allocated_seconds += to_seconds(now - std::exchange(counted_, now));
  std::erase_if(status_.gpus, [oldest = unix_ms() - gpu_lapse_ms](const store::GpuStatus& gpu) {
    return gpu.time_ms < oldest;
  });
  return std::exchange(history_changed_, false) ? std::optional(history_) : std::nullopt;
}

}  // namespace sgang::supervisor
