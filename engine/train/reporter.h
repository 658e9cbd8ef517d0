#pragma once

#include "comm/bootstrap/membership.h"
#include "cuda/api/compute.h"
#include "engine/checkpoint/manifest.h"
#include "engine/config/config.h"
#include "engine/metrics/events.h"
#include "engine/model/model.h"

namespace sgang::engine {

// The leading rank's account of a run: to the supervisor, the log and TensorBoard, each at its
// pace.
class Reporter {
 public:
  Reporter(const Config& config, comm::Membership& membership, const cuda::Compute& compute)
      : config_(config), membership_(membership), compute_(compute) {}

  void begin(int ranks, uint64_t step, uint64_t last_step);
  void stepped(const checkpoint::Progress& progress, uint64_t last_step, size_t samples,
               const Score& score, double lr);
  void evaluated(const protocol::Evaluated& result);
  void end(std::string_view how, uint64_t step);

 private:
  // Throughput since the last time that it was told.
  struct Meter {
    Clock::time_point since = Clock::now();
    size_t samples = 0;
    double take();
  };

  void tell(bool at_once);

  const Config& config_;
  comm::Membership& membership_;
  const cuda::Compute& compute_;
  EventFile events_{fs::path(config_.checkpoint.dir) / "events"};
  Clock::time_point started_ = Clock::now();
  Meter reported_;
  Meter logged_;
  Meter recorded_;
  bool first_of_generation_ = true;
  protocol::Stepped last_;
  double accuracy_ = 0;
};

}  // namespace sgang::engine
