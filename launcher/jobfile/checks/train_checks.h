#pragma once

#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

// The part of complete_and_check() that is for a job with `train`. It leaves the workers as the
// first role, and any parameter servers as the second.
void complete_train(JobFile& file);

// For keys that are not given, where the model has a default of its own.
void add_model_defaults(const JobFile& file, engine::TrainConfig& train);
// Where a key under `train`, such as "optimizer.lr", is given; or null.
const yaml::Node* train_entry(const JobFile& file, std::string_view key);

}  // namespace sgang::spec
