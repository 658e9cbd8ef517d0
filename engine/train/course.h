#pragma once

#include "engine/train/session.h"

namespace sgang::engine {

// How a data set is cut into steps.
struct Course {
  const TrainConfig& config;
  size_t size;

  // It can lie past the end only after resuming on a smaller data set.
  Position position(const checkpoint::Progress& progress) const {
    return {progress.epoch, progress.offset % size};
  }
  size_t samples_at(Position at) const { return std::min<size_t>(config.batch, size - at.offset); }
  Position after(Position at) const {
    const uint64_t end = at.offset + samples_at(at);
    return {at.epoch + end / size, end % size};
  }

  uint64_t end_of_epoch(const checkpoint::Progress& progress) const {
    return progress.step + divide_up(size - position(progress).offset, config.batch);
  }
  // From the position, since the batch size may have changed along the way.
  uint64_t last_step(const checkpoint::Progress& progress) const {
    if (config.steps != 0) return config.steps;
    if (progress.epoch >= config.epochs) return progress.step;
    return end_of_epoch(progress) +
           (config.epochs - progress.epoch - 1) * divide_up(size, config.batch);
  }
  // A step that is skipped leaves the schedule where it is.
  double lr(const checkpoint::Progress& progress) const {
    return learning_rate(config, progress.step - progress.skipped, last_step(progress));
  }
};

}  // namespace sgang::engine
