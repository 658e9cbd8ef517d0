#pragma once

#include <memory>

#include "engine/config/config.h"
#include "engine/model/model.h"

namespace sgang::engine::zoo {

// The built-in model that `config` names, for samples of this shape.
std::unique_ptr<Model> make_model(const TrainConfig& config, SampleShape shape);

}  // namespace sgang::engine::zoo
