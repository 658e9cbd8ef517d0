#pragma once

#include "launcher/jobfile/keys/keys.h"

namespace sgang::spec {

inline constexpr uint64_t most_samples = 1 << 24;

// The part of keys() that is under `train`.
std::vector<Key> train_keys();

bool names_a_library(const std::string& path);

// `loss_scale: 1024` or `loss_scale: dynamic`.
void read_short_loss_scale(const Field& field, engine::LossScaleConfig& scale);

}  // namespace sgang::spec
