// `sgang data`, and the stage-in and stage-out that a supervisor runs.

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/resources.h"
#include "launcher/cli/site_files.h"
#include "launcher/cli/table.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/host/stage.h"
#include "launcher/host/volumes.h"
#include "launcher/import/documents.h"
#include "launcher/jobfile/keys/volume_keys.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/lookup.h"
#include "launcher/queue/observer.h"
#include "launcher/report/outputs.h"

namespace sgang::cli {
namespace {

using Source = spec::Volume::Source;

std::string kind_of(const spec::Volume& volume) {
  static const std::map<Source, std::string> kinds{{Source::path, "path"},
                                                   {Source::nfs, "nfs"},
                                                   {Source::bucket, "bucket"},
                                                   {Source::scratch, "scratch"},
                                                   {Source::files, "files"}};
  return kinds.at(volume.source);
}

// Nothing for one that exists only inside a job.
std::optional<bool> is_present(const spec::Volume& volume) {
  if (volume.source != Source::path && volume.source != Source::nfs) return std::nullopt;
  try {
    std::error_code ignored;
    return fs::exists(host::volume_root({}, volume, process::current_environment()), ignored);
  } catch (const InputError&) {
    return false;
  }
}

// A claim hides the site's volume of its name, as it does for a job.
std::vector<spec::Volume> volumes_with(const std::vector<std::string>& manifests) {
  import::Documents documents;
  for (const std::string& path : manifests) documents.add_file(path);
  import::Warnings warnings;
  const yaml::Node claims = documents.claims(warnings);
  for (const std::string& warning : warnings.take()) log_line(warning);
  std::vector<spec::Volume> volumes = site().volumes;
  for (const spec::Field& claim : spec::Field(claims, "volumes").entries()) {
    std::erase_if(volumes, [&](const spec::Volume& one) { return one.name == claim.node().key; });
    volumes.push_back(spec::read_named_volume(claim, fs::current_path()));
  }
  return volumes;
}

fs::path push_lock() { return store::home() / ".push-lock"; }

// Of the same job, oldest first.
std::vector<store::Record> earlier_records(const store::Record& record) {
  std::vector<store::Record> records = store::Record::all(record.name(), record.owner());
  std::erase_if(records, [&](const store::Record& other) { return other.id() == record.id(); });
  return records;
}

// A run that was suspended, killed or cut off from its bucket has its checkpoint only in its copy.
void send_what_earlier_runs_left(const store::Record& record, const spec::JobSpec& job) {
  if (!host::has_buckets(job)) return;
  std::vector<store::Record> records = earlier_records(record);
  // Newest first, so that where two have changed a file, the bucket gets the later one's.
  std::ranges::reverse(records);
  for (const store::Record& earlier : records) {
    if (report::unsent_data(earlier).empty() || queue::is_active(earlier)) continue;
    host::send_earlier_copies(job, report::job_in(earlier), push_lock(),
                              process::current_environment());
  }
}

}  // namespace

int data_list(const std::vector<std::string>& manifests, bool json) {
  Json list = Json::array();
  Table table{{"NAME", "KIND", "ACCESS", "SOURCE"}};
  for (const spec::Volume& volume : volumes_with(manifests)) {
    const std::string source =
        spec::describe_source(volume) + (volume.sub_path.empty() ? "" : "/" + volume.sub_path);
    const std::string& endpoint = volume.bucket.endpoint;
    const std::optional<bool> present = is_present(volume);
    list.push_back({{"name", volume.name},
                    {"kind", kind_of(volume)},
                    {"source", source},
                    {"endpoint", endpoint.empty() ? Json() : Json(endpoint)},
                    {"read_only", volume.read_only},
                    {"present", present}});
    table.push_back({volume.name, kind_of(volume), volume.read_only ? "ro" : "rw",
                     source + (endpoint.empty() ? "" : " at " + endpoint) +
                         (present == false ? " (not on this host)" : "")});
  }
  if (json) {
    fmt::print("{}\n", dump_json(list, 2));
  } else if (list.empty()) {
    fmt::print("No site file defines a volume. Add `volumes: {{NAME: PATH}}` to one.\n");
  } else {
    print_table(table);
  }
  return 0;
}

int data_push(const std::string& name) {
  const store::Record record = queue::find_job(name, queue::Purpose::control).only_record();
  // A suspended job that is resumed takes a new copy.
  if (queue::is_active(record) && queue::observe(record).state != store::State::Suspended) {
    throw InputError("{} has not ended; it copies its data back when it does", name);
  }
  const spec::JobSpec job = report::job_in(record);
  const bool any = !host::unsent_copies(job).empty();
  host::remove_fetched_images(job);
  host::stage_out(job, push_lock(), process::current_environment());
  fmt::print("{} {}\n", name, any ? "has been copied back" : "has nothing to copy back");
  warn_of_unsent_data(record.name(), record.owner());
  return 0;
}

int stage(const std::string& record, bool out) {
  const spec::JobSpec job = store::Record(record).submission().job;
  const process::Environment environment = process::current_environment();
  if (out) {
    host::remove_fetched_images(job);
    host::stage_out(job, push_lock(), environment);
  } else {
    host::stage(job, environment);
    send_what_earlier_runs_left(store::Record(record), job);
    host::stage_in(job, environment);
  }
  return 0;
}

}  // namespace sgang::cli
