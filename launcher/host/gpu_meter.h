#pragma once

#include <memory>

#include "comm/protocol/messages.h"

namespace sgang::host {

// Measures GPUs through NVML, where the node has it. A thread of its own does that, since a sick
// driver can block for good.
class GpuMeter {
 public:
  // `devices` is as in CUDA_VISIBLE_DEVICES.
  explicit GpuMeter(const std::string& devices);
  GpuMeter(const GpuMeter&) = delete;
  GpuMeter& operator=(const GpuMeter&) = delete;
  ~GpuMeter();

  // Empty unless there is a new measurement.
  std::vector<protocol::GpuUse> take();

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace sgang::host
