#pragma once

#include "engine/data/dataset.h"
#include "engine/train/reporter.h"
#include "engine/train/serving.h"

namespace sgang::engine {

enum class Outcome : uint8_t {
  finished,
  stopped,    // on request, with a checkpoint to continue from
  dismissed,  // the job goes on, or has ended, without this rank
};

// The engine's loop: feeds a model from a data set, one Session step at a time.
class Trainer {
 public:
  Trainer(const Config& config, const Data& data, Model& model, Strategy& strategy,
          comm::Membership& membership);

  // Throws comm::Broken only if there is no supervisor to recover with.
  Outcome run();

 private:
  // Nothing if the ranks have agreed to regroup.
  std::optional<Outcome> run_generation();
  // While a generation lacks servers or workers.
  std::optional<Outcome> stand_by(bool settled);
  void step();
  uint64_t next_pause() const;
  // One pass for each part, of the batch of `samples` at a position. The parts start from `first`.
  Score compute(Position at, size_t samples, size_t first, const std::vector<Share>& parts,
                double loss_scale);
  void choose_samples(Position at, Share part);
  bool evaluation_due() const;
  void evaluate();
  Batch read_batch(const Dataset& dataset, uint64_t epoch, bool training);
  void stepped(size_t samples, const Score& score, double lr);
  const checkpoint::Progress& progress() const { return session_.progress(); }
  uint64_t last_step() const { return course_.last_step(progress()); }
  bool leads() const {
    return session_.communicator().rank() == (serving_ ? serving_->leader() : 0);
  }

  const TrainConfig& config_;
  const uint64_t checkpoint_steps_;
  const Data& data_;
  const Course course_;
  Model& model_;
  Strategy& strategy_;
  comm::Membership& membership_;
  Reporter reporter_;
  // Before the session, which must let go of its buffers first.
  std::optional<Serving> serving_;
  std::array<double, 2> evaluation_{};
  Session session_;
  bool log_samples_;

  std::vector<uint64_t> ids_;
  std::vector<int32_t> labels_;
  Floats inputs_;
};

}  // namespace sgang::engine
