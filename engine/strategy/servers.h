#pragma once

#include "engine/strategy/strategy.h"
#include "engine/strategy/sums.h"

namespace sgang::engine {

// `strategy: ps`. Each server updates an even share of the weights, on the host. A worker pulls
// them all, computes one task with begin() and reduce(), and pushes the gradient. Serving says who
// does which when.
class ParameterServers final : public Strategy {
 public:
  ParameterServers(const TrainConfig& train, const std::vector<Unit>& units, Processors processors)
      : Strategy(train, units, processors.model, processors.host) {}

  // Their ranks. The servers are in the order in which they were started.
  const std::vector<int>& servers() const { return servers_; }
  const std::vector<int>& workers() const { return workers_; }
  bool holds_state() const override { return position_.second != 0; }
  std::vector<Share> begin_evaluation(size_t samples, size_t most) override;

  // On a worker.
  void pull();
  void push();
  // On a server. A step's gradient is the sum of `terms`, which are numbered as they are taken.
  void send_weights(int worker);
  void take_term(int worker, size_t term, size_t terms);
  // Returns once every server has called it, and so has the whole of a step's gradient.
  void meet();

 private:
  bool arrange() override;
  std::vector<Share> plan(size_t samples) override;
  const float* weights_of(size_t unit) override;
  float* gradients_of(size_t unit) override { return gradients_.room_for(unit); }
  void take_gradient(size_t unit) override { gradients_.add(unit); }
  void finish_reducing() override {}
  Portion::Gradients reduced() const override { return {sum_.sum(), false}; }
  void combine(std::span<int64_t> values, comm::Reduction reduction) override;
  void with_each_server(comm::Verb verb, float* whole);

  std::vector<int> servers_;
  std::vector<int> workers_;
  std::pair<size_t, size_t> position_;  // among the servers, and their number; zeros on a worker

  cuda::Array<float> weights_{compute()};
  Accumulator gradients_{layout(), compute()};

  cuda::Array<float> term_{portion().compute()};
  RunningSum sum_{portion().compute(), config().reproducible};
  std::array<int64_t, 2> heard_{};
};

}  // namespace sgang::engine
