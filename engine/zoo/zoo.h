#pragma once

#include "cuda/api/compute.h"
#include "engine/config/config.h"
#include "engine/model/model.h"

namespace sgang::engine::zoo {

// For samples of this shape. Text has a vocabulary.
std::unique_ptr<Zoo> open(cuda::Compute& compute, const TrainConfig& config, SampleShape shape,
                          std::vector<std::string> vocabulary = {});

// The model that `config` names: one that is built in, or a shared library's.
std::unique_ptr<Model> make_model(Zoo& zoo, const TrainConfig& config);

}  // namespace sgang::engine::zoo
