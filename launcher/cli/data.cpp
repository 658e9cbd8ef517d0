// `sgang data`, and the two steps that a supervisor has done for it.

#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/resources.h"
#include "launcher/cli/table.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/host/stage.h"
#include "launcher/host/volumes.h"
#include "launcher/import/documents.h"
#include "launcher/spec/volume_keys.h"
#include "launcher/store/queue.h"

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
  std::vector<spec::Volume> volumes = store::site().volumes;
  for (const spec::Field& claim : spec::Field(claims, "volumes").entries()) {
    std::erase_if(volumes, [&](const spec::Volume& one) { return one.name == claim.node().key; });
    volumes.push_back(spec::read_named_volume(claim, fs::current_path()));
  }
  return volumes;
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
  // An earlier job of that name is known by its record.
  const store::Record record =
      name.find('/') == std::string::npos ? store::Record::require(name) : store::Record(name);
  const store::State state = store::observe(record).state;
  const auto latest = store::Record::latest(record.name());
  // A suspended job that has been submitted again can never be resumed.
  const bool replaced = latest && !fs::equivalent(latest->path(), record.path());
  if (!store::has_ended(state) && (state != store::State::Suspended || !replaced)) {
    throw InputError("{} has not ended; it copies its data back when it does", name);
  }
  spec::JobSpec job = record.submission().job;
  job.stage = record.path();
  const bool any = !host::unsent_copies(job).empty();
  host::stage_out(job, process::current_environment());
  host::remove_fetched_images(job);
  fmt::print("{} {}\n", name, any ? "has been copied back" : "has nothing to copy back");
  warn_of_unsent_data(record.name());
  return 0;
}

int stage(const std::string& record, bool out) {
  const spec::JobSpec job = store::Record(record).submission().job;
  if (out) host::remove_fetched_images(job);
  (out ? host::stage_out : host::stage)(job, process::current_environment());
  return 0;
}

}  // namespace sgang::cli
