#pragma once

// Whether a job may continue from a checkpoint. It may if it would then end as it was asked to, or
// if the user has accepted the difference and that can still take effect.

#include "engine/checkpoint/directory.h"
#include "engine/config/config.h"

namespace sgang::engine {

// These add to config.settings what the job file alone does not say.

// The content of the pretrained model or of the model's library, and how servers apply gradients.
void describe_origins(Config& config);
// `samples` is the size of the training data.
void describe_data(Config& config, const std::string& fingerprint, uint64_t samples);
void describe_processor(Config& config, const std::string& processor);

// Throws InputError, with the difference and what to do. Data that has not been described is taken
// to be the same.
void require_continuable(const Config& config, const fs::path& checkpoint,
                         const checkpoint::Manifest& manifest);
// For the log of a job that does continue: what is otherwise from here on.
std::vector<std::string> changes_since(const Config& config, const checkpoint::Manifest& manifest);

}  // namespace sgang::engine
