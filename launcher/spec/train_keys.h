#pragma once

#include "launcher/spec/keys.h"

namespace sgang::spec {

// The part of keys() that is under `train`.
std::vector<Key> train_keys();

// `loss_scale: 1024` or `loss_scale: dynamic`.
void read_short_loss_scale(const Field& field, engine::LossScaleConfig& scale);

}  // namespace sgang::spec
