#pragma once

#include "launcher/import/kubernetes/catalog.h"

namespace sgang::import {

// TFJob, PyTorchJob and MPIJob.
bool is_kubeflow_job(std::string_view kind);
// A job file's tree, in which claims are still only names. Throws InputError.
Node translate_kubeflow(const Node& manifest, Catalog& catalog, Warnings& warnings);

}  // namespace sgang::import
