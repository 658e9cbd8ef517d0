#pragma once

#include "comm/bootstrap/membership.h"
#include "engine/metrics/events.h"

namespace sgang::capi {

// A program's figures, to the supervisor and to TensorBoard.
class Metrics {
 public:
  explicit Metrics(comm::Membership& membership) : membership_(membership) {}

  // Only the rank that `leads` speaks for the steps. With no `directory` there are no events.
  void begin_generation(bool leads, const std::string& directory, uint64_t step);
  void stepped(uint64_t step, uint64_t samples, double loss, double lr);
  void figure(uint64_t step, std::string_view name, double value);
  // Tells of the last step, if that has not been done.
  void flush();

 private:
  comm::Membership& membership_;
  std::optional<engine::EventFile> events_;
  bool leads_ = false;
  bool first_ = true;
  protocol::Stepped last_;
  uint64_t samples_ = 0;
  Clock::time_point started_ = Clock::now();
  Clock::time_point told_;
  Clock::time_point recorded_;
};

}  // namespace sgang::capi
