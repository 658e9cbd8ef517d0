#pragma once

#include "base/json.h"
#include "launcher/queue/observer.h"

namespace sgang::report {

// All that is known of a job: what `sgang get --json` prints, and the dashboard shows.
Json describe(const queue::Observed& job);

// Its `url`, `local_url`, `ssh`, `logdir` and `error`, or null unless it should be running.
Json tensorboard_of(const queue::Observed& job);

// The `directories` that it has ended without copying back to its buckets, and the `command` that
// does; or null.
Json unsent_data_of(const queue::Observed& job);

Json to_json(const store::GpuStatus& gpu);
Json time_or_null(std::optional<int64_t> ms);

}  // namespace sgang::report
