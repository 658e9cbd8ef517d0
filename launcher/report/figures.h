#pragma once

// What is worked out from a job and its status for people to read. Pure.

#include "launcher/job/job_spec.h"
#include "launcher/store/status.h"

namespace sgang::report {

struct Resources {
  int cpus = 0;
  int gpus = 0;
};
Resources requested(const spec::JobSpec& job);
// What the ranks hold now, by node.
std::map<std::string, Resources> held(const spec::JobSpec& job, const store::Status& status);

std::optional<int64_t> started_ms(const store::Status& status);
std::optional<int64_t> ended_ms(const store::Status& status);

// Until the engine's last step, at its recent pace.
std::optional<double> seconds_left(const store::Status& status);
// From 0 to 1: the part of its time on nodes that went into steps that were kept.
std::optional<double> useful_share(const store::Status& status);

// What one of Slurm's reasons for a wait means. Empty for one that is not known.
std::string explain_wait(const std::string& reason);

// "45s", "12m30s", "3h05m", "2d04h"
std::string brief_duration(double seconds);
// "512 MiB", "1.5 GiB"
std::string brief_bytes(uint64_t bytes);
// "0.25", "12.5", "20217"
std::string brief_rate(double rate);

// A program's words, without the sequences and control characters that would act on a terminal.
// If `styled` they keep their colours, which end with them, and their tabs.
std::string printable(std::string_view text, bool styled = false);
// What a terminal is left showing of a line that a progress bar has drawn over.
std::string_view last_drawn(std::string_view line);

}  // namespace sgang::report
