#include "engine/train/trainer.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "engine/data/order.h"

namespace sgang::engine {
namespace {

constexpr size_t evaluation_batch = 128;
constexpr Duration report_interval = 100ms;

}  // namespace

Trainer::Trainer(const Config& config, const Data& data, Model& model, Strategy& strategy,
                 comm::Membership& membership)
    : config_(config.train),
      data_(data),
      model_(model),
      strategy_(strategy),
      membership_(membership),
      session_(config, strategy, membership),
      log_samples_(get_env("SGANG_LOG_SAMPLES").has_value()) {}

Outcome Trainer::run() {
  for (std::string cause;;) {
    try {
      if (!session_.join(std::exchange(cause, {}))) return Outcome::dismissed;
      if (const auto outcome = run_generation()) return *outcome;
    } catch (const comm::Broken& broken) {
      if (!membership_.supervised()) throw;
      cause = broken.what();
      log_line(fmt::format("interrupted after step {}: {}", session_.progress().step, cause));
    }
  }
}

std::optional<Outcome> Trainer::run_generation() {
  const auto& progress = session_.progress();
  first_of_generation_ = true;
  reported_ = logged_ = {};
  if (leads() && progress.step < last_step()) {
    log_line(fmt::format("training {} on {} from step {} to {}", config_.model,
                         counted(session_.communicator().size(), "rank"), progress.step,
                         last_step()));
  } else if (leads()) {
    log_line(fmt::format(
        "nothing is left to train at step {}; raise train.epochs or train.steps to go on",
        progress.step));
  }
  while (progress.step < last_step()) {
    if (session_.stopping()) {
      session_.save();
      if (leads()) log_line(fmt::format("stopped at step {}", progress.step));
      return Outcome::stopped;
    }
    if (session_.regrouping()) return std::nullopt;
    session_.keep_saving();
    if (evaluation_due()) evaluate();
    step();
  }
  evaluate();
  session_.save();
  if (leads()) log_line(fmt::format("finished at step {}", progress.step));
  return Outcome::finished;
}

// From the position, since the batch size may have changed along the way.
uint64_t Trainer::last_step() const {
  if (config_.steps != 0) return config_.steps;
  const auto& [step, epoch, offset, updates, loss_scale] = session_.progress();
  if (epoch >= config_.epochs) return step;
  const size_t size = data_.train->size();
  return step + divide_up(size - offset % size, config_.batch) +
         (config_.epochs - epoch - 1) * divide_up(size, config_.batch);
}

void Trainer::step() {
  const size_t size = data_.train->size();
  const uint64_t epoch = session_.progress().epoch;
  // The position can lie past the end only after resuming on a smaller data set.
  const uint64_t offset = session_.progress().offset % size;
  const size_t samples = std::min<size_t>(config_.batch, size - offset);

  Score score;
  for (const Share& part : session_.begin(samples)) {
    ids_.clear();
    for (size_t i = 0; i < part.count; ++i) {
      ids_.push_back(shuffled(config_.seed, epoch, size, offset + part.first + i));
    }
    if (log_samples_) {
      // Before the step and not after, when this rank may be dead and its work committed by others.
      log_line(fmt::format(
          "samples of step {}, generation {}, epoch {}: {}", session_.progress().step + 1,
          session_.communicator().generation().number, epoch, fmt::join(ids_, " ")));
    }
    score +=
        model_.train(read_batch(*data_.train, epoch), 1 / static_cast<float>(samples), strategy_);
  }
  score = session_.reduce(score);
  session_.commit(epoch + (offset + samples) / size, (offset + samples) % size);
  if (leads()) report_step(samples, score.loss / static_cast<double>(samples));
}

Batch Trainer::read_batch(const Dataset& dataset, uint64_t epoch) {
  inputs_.reserve(ids_.size() * dataset.shape().size());
  labels_.resize(ids_.size());
  dataset.read(ids_, inputs_.data(), labels_.data());
  return {ids_, epoch, inputs_.data(), labels_.data()};
}

bool Trainer::evaluation_due() const {
  const auto& progress = session_.progress();
  const uint64_t every = config_.evaluate_every;
  return progress.step > 0 && (every != 0 ? progress.step % every == 0 : progress.offset == 0);
}

void Trainer::evaluate() {
  if (!data_.test) return;
  comm::Communicator& communicator = session_.communicator();
  const Share mine = share_of(data_.test->size(), communicator.size(), communicator.rank());
  Score score;
  for (size_t done = 0; done < mine.count; done += evaluation_batch) {
    ids_.resize(std::min(evaluation_batch, mine.count - done));
    std::iota(ids_.begin(), ids_.end(), mine.first + done);
    score += model_.evaluate(read_batch(*data_.test, 0), strategy_);
  }
  evaluation_ = {score.loss, score.correct};
  communicator.run(
      {.verb = comm::Verb::allreduce, .buffer = comm::Buffer::of(std::span(evaluation_))});
  if (!leads()) return;
  const auto count = static_cast<double>(data_.test->size());
  const protocol::Evaluated result{session_.progress().step, evaluation_[0] / count,
                                   evaluation_[1] / count};
  membership_.report(result);
  log_line(fmt::format("step {}: test loss {:.4f}, test accuracy {:.2f}%", result.step, result.loss,
                       100 * result.accuracy));
}

double Trainer::Meter::take() {
  const double rate = static_cast<double>(samples) / to_seconds(Clock::now() - since);
  *this = {};
  return rate;
}

void Trainer::report_step(size_t samples, double loss) {
  reported_.samples += samples;
  logged_.samples += samples;
  const auto now = Clock::now();
  const uint64_t step = session_.progress().step;
  const uint64_t total = last_step();
  const bool first_or_last =
      std::exchange(first_of_generation_, false) || step == total || session_.stopping();
  if (first_or_last || now - reported_.since > report_interval) {
    membership_.report(protocol::Stepped{step, total, loss, reported_.take()});
  }
  // Often at first, and once a minute in a long run.
  if (first_or_last ||
      now - logged_.since > std::clamp<Clock::duration>((now - started_) / 10, 2s, 60s)) {
    log_line(fmt::format("step {}/{}: loss {:.4f}, {:.0f} samples/s", step, total, loss,
                         logged_.take()));
  }
}

}  // namespace sgang::engine
