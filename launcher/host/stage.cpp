#include "launcher/host/stage.h"

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/buckets.h"
#include "launcher/host/image.h"
#include "launcher/host/mount_namespace.h"
#include "launcher/job/resources.h"
#include "launcher/job/secrets.h"
#include "launcher/job/setup_programs.h"
#include "launcher/secrets/values.h"

namespace sgang::host {
namespace {

void stage_role(const spec::JobSpec& job, const spec::Role& role,
                const process::Environment& environment) {
  const spec::Image& image = job.image_of(role);
  const Runtime runtime = choose_runtime(image, environment);
  if (runtime.kind != Runtime::Kind::host) return fetch_image(job, image, runtime, environment);
  if (!image.empty()) log_line(fmt::format("{} runs on the host, not in {}", role.name, image.uri));
  require_command_for_host(job, role);
  require_namespace_for(job, role, environment);
}

}  // namespace

bool needs_staging(const spec::JobSpec& job) {
  return job.code || !spec::all_volumes(job).empty() || !spec::all_images(job).empty() ||
         !spec::secrets_for_nodes(job).empty();
}

void stage(const spec::JobSpec& job, const process::Environment& environment) {
  if (job.code) {
    refresh_if_missing(job.snapshot);
    if (!fs::is_directory(job.snapshot)) throw InputError("the snapshot {} is gone", job.snapshot);
    log_line("the code is in " + job.snapshot);
  }
  for (const spec::Secret* secret : spec::secrets_for_nodes(job)) {
    if (!spec::uses_variables(secret->file)) spec::secret_bytes(*secret, environment);
  }
  for (const spec::Volume* volume : spec::all_volumes(job)) {
    if (!spec::uses_variables(volume->path)) require_source(job, *volume, environment, true);
  }
  for (const spec::Role& role : job.roles) stage_role(job, role, environment);
  for (const spec::SetupProgram& program : job.setup_programs) {
    spec::JobSpec own = spec::job_running(job, program);
    own.roles.front().name = program.keys.name;
    stage_role(own, own.roles.front(), environment);
  }
}

void require_command_for_host(const spec::JobSpec& job, const spec::Role& role) {
  if (job.train || !job.command_of(role).empty()) return;
  throw InputError("{} has no command, and on the host there is no entry point to run", role.name);
}

void require_namespace_for(const spec::JobSpec& job, const spec::Role& role,
                           const process::Environment& environment) {
  if ((job.volumes.empty() && role.volumes.empty() && !job.code) || namespaces_work()) return;
  std::vector<Mount> mounts;
  for (const spec::Volume& volume : job.volumes_of(role)) {
    if (volume.source == spec::Volume::Source::scratch && volume.mount == "/dev/shm") continue;
    std::string source;
    try {
      source = volume_source(job, volume, environment);
    } catch (const InputError&) {
      source.clear();  // It is known only to a rank.
    }
    if (!source.starts_with('/')) source = spec::describe_source(volume);
    mounts.push_back({source, volume.mount, volume.read_only});
  }
  if (job.code && !job.code->mount.empty()) mounts.push_back({"${SGANG_CODE}", job.code->mount});
  require_namespace(mounts);
}

}  // namespace sgang::host
