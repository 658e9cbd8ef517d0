#pragma once

// Init containers that wait for another pod or for a Service. Neither has a name here.

#include "launcher/import/kubernetes/pod.h"

namespace sgang::import {

// The host of the cluster's that the container only waits for, or empty if it names none. Throws
// InputError if it names one, and does more than wait.
std::string awaited_host(const Pods& container, const PodContext& context);

}  // namespace sgang::import
