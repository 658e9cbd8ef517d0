#pragma once

#include <algorithm>

#include "engine/checkpoint/manifest.h"
#include "engine/config/config.h"

namespace sgang::engine {

// Counts a step in fp16, as DeepSpeed's scaler does. Throws InputError if there is no lower scale
// to try.
inline void adjust_loss_scale(const LossScaleConfig& config, bool overflowed,
                              checkpoint::Progress& progress) {
  progress.skipped += overflowed ? 1 : 0;
  if (!config.dynamic) {
    constexpr uint64_t patience = 50;
    progress.overflows = overflowed ? progress.overflows + 1 : 0;
    if (progress.overflows < patience) return;
    throw InputError(
        "{} steps in a row have overflowed; lower train.loss_scale, or leave it dynamic", patience);
  }
  if (!overflowed) {
    if (++progress.steady < config.window) return;
    progress.steady = progress.overflows = 0;
    progress.loss_scale = std::min(2 * progress.loss_scale, 0x1p64);
    return;
  }
  progress.steady = 0;
  if (++progress.overflows < config.hysteresis) return;
  if (progress.loss_scale <= config.least) {
    throw InputError(
        "the gradient is not finite at step {}, even at the least loss scale; try bf16, or a lower "
        "train.optimizer.lr",
        progress.step + 1);
  }
  progress.loss_scale = std::max(progress.loss_scale / 2, config.least);
}

}  // namespace sgang::engine
