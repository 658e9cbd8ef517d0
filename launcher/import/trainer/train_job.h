#pragma once

#include "launcher/import/kubernetes/catalog.h"

namespace sgang::import {

// Kubeflow Trainer's TrainJob, as a job file's tree in which claims are still only names. Throws
// InputError.
Node translate_train_job(const Node& manifest, Catalog& catalog, Warnings& warnings);

}  // namespace sgang::import
