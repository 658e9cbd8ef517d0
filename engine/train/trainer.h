#pragma once

#include "engine/data/dataset.h"
#include "engine/train/session.h"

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
  uint64_t last_step() const;
  void step();
  bool evaluation_due() const;
  void evaluate();
  Batch read_batch(const Dataset& dataset, uint64_t epoch);
  void report_step(size_t samples, double loss);
  bool leads() const { return session_.communicator().rank() == 0; }

  const TrainConfig& config_;
  const Data& data_;
  Model& model_;
  Strategy& strategy_;
  comm::Membership& membership_;
  Session session_;
  bool log_samples_;

  std::vector<uint64_t> ids_;
  std::vector<int32_t> labels_;
  Floats inputs_;
  std::array<double, 2> evaluation_{};

  // Throughput since the last time that it was told.
  struct Meter {
    Clock::time_point since = Clock::now();
    size_t samples = 0;
    double take();
  };
  Clock::time_point started_ = Clock::now();
  Meter reported_;
  Meter logged_;
  bool first_of_generation_ = true;
};

}  // namespace sgang::engine
