#include "launcher/report/outputs.h"

#include "base/error.h"
#include "launcher/host/buckets.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/queue/lookup.h"

namespace sgang::report {

std::string checkpoints_of(const store::Record& record, const store::Status& status) {
  std::string real = status.ledger.real_checkpoint_dir.value_or(status.ledger.checkpoint_dir);
  if (std::error_code ignored; real == status.ledger.checkpoint_dir || fs::exists(real, ignored)) {
    return real;
  }
  const spec::JobSpec job = record.submission().job;
  for (const spec::Volume* volume : spec::all_volumes(job)) {
    if (volume->source != spec::Volume::Source::bucket) continue;
    if (const fs::path copy = host::staged_copy(job, volume->bucket); host::lies_in(real, copy)) {
      return "s3://" + host::rebased(real, copy, volume->bucket.path).native();
    }
  }
  return real;
}

spec::JobSpec job_in(const store::Record& record) {
  spec::JobSpec job = record.submission().job;
  job.stage = record.path();
  return job;
}

std::vector<std::string> unsent_data(const store::Record& record) {
  const fs::path copies = record.path() / "buckets";
  if (list_directory(copies).empty()) return {};
  try {
    return host::unsent_copies(job_in(record));
  } catch (const Error&) {
    return {copies};
  }
}

std::string push_command(const store::Record& record) {
  const bool by_name = record.is_latest() && queue::is_from_here(record);
  return "sgang data push " + (by_name ? record.name() : record.id());
}

}  // namespace sgang::report
