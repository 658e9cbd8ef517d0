#pragma once

#include "launcher/import/kubeflow/job_reader.h"

namespace sgang::import {

// What the operator would add to the variables of a PyTorchJob with an elasticPolicy.
Scope elastic_variables(const std::string& job);
// Gives the pods the policy's range, if they can have one, and reports its other keys.
void read_elastic_policy(JobReader& reader, Object& policy, std::vector<Pods>& roles);

}  // namespace sgang::import
