#pragma once

// The etcd at which an elastic PyTorchJob's pods would have met.

#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {

// Whether the manifest runs an etcd and nothing else.
bool is_etcd(const Node& manifest);
// Throws InputError if the pods' own program is told where that etcd is.
void require_no_use_of_etcd(const Pods& pods);

}  // namespace sgang::import
