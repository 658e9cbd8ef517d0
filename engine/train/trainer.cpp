#include "engine/train/trainer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/outage.h"
#include "base/text.h"
#include "engine/data/order.h"

namespace sgang::engine {
namespace {

class DataUnreachable : public Error {
 public:
  using Error::Error;
};

}  // namespace

Trainer::Trainer(const Config& config, const Data& data, Model& model, Strategy& strategy,
                 comm::Membership& membership)
    : config_(config.train),
      checkpoint_steps_(config.checkpoint.every_steps),
      data_(data),
      course_{config_, data.train->size()},
      model_(model),
      strategy_(strategy),
      membership_(membership),
      reporter_(config, membership, strategy.compute()),
      session_(config, strategy, membership),
      log_samples_(get_env("SGANG_LOG_SAMPLES").has_value()) {
  auto* const servers = dynamic_cast<ParameterServers*>(&strategy);
  if (servers == nullptr) return;
  const auto work = [this](const Task& task, double loss_scale) {
    const Share share = task.share();
    return compute(task.batch, task.samples, share.first, session_.begin(share.count), loss_scale);
  };
  serving_.emplace(course_, *servers,
                   Serving::Hooks{work, std::bind_front(&Trainer::stepped, this)});
}

Outcome Trainer::run() {
  for (std::string cause;;) {
    try {
      if (!session_.join(std::exchange(cause, {}))) return Outcome::dismissed;
      if (const auto outcome = run_generation()) return *outcome;
    } catch (const comm::Broken& broken) {
      if (!membership_.supervised()) throw;
      cause = broken.what();
      log_line(fmt::format("interrupted after step {}: {}", progress().step, cause));
    } catch (const DataUnreachable&) {
      // A rank that is alone has no peer to keep its steps.
      if (session_.communicator().size() == 1) session_.save(Session::Occasion::pause);
      throw;
    }
  }
}

std::optional<Outcome> Trainer::run_generation() {
  if (leads()) reporter_.begin(session_.communicator().size(), progress().step, last_step());
  if (leads() && !data_.label.empty())
    log_line(fmt::format("the labels of the {} are in {}", counted(course_.size, "sample"),
                         data_.label));
  if (leads() && !data_.remark.empty()) log_line(data_.remark);
  if (serving_) {
    serving_->begin_generation(session_);
    const bool settled = serving_->run(0);
    if (!serving_->able()) return stand_by(settled);
  }
  while (progress().step < last_step()) {
    // Portions pass from one set of ranks to the next through a checkpoint.
    if (session_.stopping() || (session_.regrouping() && !strategy_.replicated()))
      session_.save(Session::Occasion::pause);
    if (session_.stopping()) {
      if (leads()) reporter_.end("stopped", progress().step);
      return Outcome::stopped;
    }
    if (session_.regrouping()) return std::nullopt;
    session_.keep_saving();
    if (evaluation_due()) evaluate();
    if (serving_) {
      serving_->run(next_pause());
    } else {
      step();
    }
  }
  evaluate();
  session_.save(Session::Occasion::end);
  if (leads()) reporter_.end("finished", progress().step);
  return Outcome::finished;
}

std::optional<Outcome> Trainer::stand_by(bool settled) {
  while (!session_.stopping() && !session_.regrouping()) serving_->run(0);
  if (!session_.stopping()) return std::nullopt;
  // A checkpoint with tasks open would leave their samples out.
  if (settled) session_.save(Session::Occasion::pause);
  if (leads()) reporter_.end(settled ? "stopped" : "stopped without saving", progress().step);
  return Outcome::stopped;
}

void Trainer::step() {
  const Position at = course_.position(progress());
  const size_t samples = course_.samples_at(at);
  const double loss_scale = progress().loss_scale;
  const double lr = course_.lr(progress());
  const Score score = session_.reduce(compute(at, samples, 0, session_.begin(samples), loss_scale));
  session_.commit(session_.decide(course_.after(at), lr, loss_scale));
  if (leads()) stepped(samples, score, lr);
}

// The next step at which the ranks have something to do together.
uint64_t Trainer::next_pause() const {
  const auto multiple = [&](uint64_t every) { return (progress().step / every + 1) * every; };
  const uint64_t evaluation = config_.evaluate_every != 0 ? multiple(config_.evaluate_every)
                                                          : course_.end_of_epoch(progress());
  return std::min(
      {last_step(), evaluation, checkpoint_steps_ != 0 ? multiple(checkpoint_steps_) : evaluation});
}

void Trainer::choose_samples(Position at, Share part) {
  ids_.clear();
  for (size_t i = part.first; i < part.first + part.count && at.offset + i < course_.size; ++i) {
    ids_.push_back(shuffled(config_.seed, at.epoch, course_.size, at.offset + i));
  }
}

Score Trainer::compute(Position at, size_t samples, size_t first, const std::vector<Share>& parts,
                       double loss_scale) {
  const auto scale = static_cast<float>(loss_scale) / static_cast<float>(samples);
  Score score;
  for (const auto [start, count] : parts) {
    if (count == 0) {
      ids_ = {0};
      model_.train(read_batch(*data_.train, at.epoch, true), 0, strategy_);
      continue;
    }
    // The same part of the next batch is most likely this rank's too.
    choose_samples(course_.after(at), {first + start, count});
    data_.train->read_ahead(ids_);
    choose_samples(at, {first + start, count});
    if (log_samples_) {
      // Before the step and not after, when this rank may be dead and its work committed by others.
      log_line(fmt::format("samples of batch {}, generation {}, epoch {}: {}", at.offset,
                           session_.communicator().generation().number, at.epoch,
                           fmt::join(ids_, " ")));
    }
    score += model_.train(read_batch(*data_.train, at.epoch, true), scale, strategy_);
  }
  return score;
}

Batch Trainer::read_batch(const Dataset& dataset, uint64_t epoch, bool training) {
  inputs_.reserve(ids_.size() * dataset.shape().size());
  labels_.resize(ids_.size() * dataset.shape().labels());
  try {
    outlast_outage([&] { dataset.read(ids_, inputs_.data(), labels_.data()); });
  } catch (const Unreachable& error) {
    throw DataUnreachable("{}", error.what());
  }
  return {ids_, epoch, inputs_.data(), labels_.data(), config_.seed, training};
}

bool Trainer::evaluation_due() const {
  const uint64_t every = config_.evaluate_every;
  return progress().step > 0 &&
         (every != 0 ? progress().step % every == 0 : progress().offset == 0);
}

void Trainer::evaluate() {
  if (!data_.test) return;
  comm::Communicator& communicator = session_.communicator();
  // No more than a pass of training takes, so that it needs no more memory.
  const size_t parts =
      std::max<size_t>(communicator.size(), config_.reproducible ? config_.shards : 1);
  const size_t most = std::min({size_t{128}, divide_up(config_.batch, parts),
                                config_.micro_batch != 0 ? config_.micro_batch : config_.batch});
  Score score;
  for (const auto [first, count] : strategy_.begin_evaluation(data_.test->size(), most)) {
    ids_.resize(std::max<size_t>(count, 1));
    std::iota(ids_.begin(), ids_.end(), count > 0 ? first : 0);
    const Score part = model_.evaluate(read_batch(*data_.test, 0, false), strategy_);
    if (count > 0) score += part;
  }
  evaluation_ = {score.loss, score.correct};
  communicator.run({comm::Verb::allreduce, comm::Buffer::of(std::span(evaluation_))});
  require_finite(evaluation_[0], "test loss", progress().step);
  const auto count = static_cast<double>(data_.test->size());
  if (leads())
    reporter_.evaluated({progress().step, evaluation_[0] / count, evaluation_[1] / count});
}

void Trainer::stepped(size_t samples, const Score& score, double lr) {
  reporter_.stepped(progress(), last_step(), samples, score, lr);
}

}  // namespace sgang::engine
