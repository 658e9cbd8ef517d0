#pragma once

#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {

// An operator's Services make each pod a host, named JOB-ROLE-INDEX. Where commands and variables
// use the first pod as one, `first_address` takes its place. Any other such host is refused, and so
// is that one if `first_address` is empty. `infix` stands before the index.
void replace_pod_names(const std::string& job, std::vector<Pods>& roles,
                       std::string_view first_address, std::string_view infix = "");

}  // namespace sgang::import
