#pragma once

// Picks what a listing needs out of a record's files. Decoding them whole takes ten times as long.

#include <map>
#include <mutex>

#include "launcher/job/job_spec.h"
#include "launcher/store/status.h"

namespace sgang::report {

// Its state, reason, Slurm jobs, steps, restarts and times. Nothing if it is damaged or in a later
// format, which decoding it will then explain.
std::optional<store::Status> skim_status(std::string_view text);

struct Shape {
  std::string kind;
  int ranks = 0;
  int gpus = 0;
};
Shape shape_of(const spec::JobSpec& job);

// Decodes one job of each shape, since most of a user's many jobs differ only in other things. Any
// thread may use it.
class Shapes {
 public:
  // From the text of job.json. Throws Error.
  Shape of(std::string_view submission);

 private:
  std::mutex mutex_;
  std::map<std::string, Shape> known_;
};

}  // namespace sgang::report
