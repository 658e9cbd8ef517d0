#include "launcher/host/volumes.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/stat.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/host.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/job/secrets.h"
#include "launcher/plan/task.h"
#include "launcher/secrets/values.h"

namespace sgang::host {
namespace {

using Source = spec::Volume::Source;

fs::path mounted_export(const spec::Volume& volume) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/self/mounts", "r"),
                                                    ::endmntent);
  fs::path found;
  size_t longest = 0;
  mntent entry{};
  std::array<char, 8192> text{};
  while (table && ::getmntent_r(table.get(), &entry, text.data(), text.size()) != nullptr) {
    const std::string device = entry.mnt_fsname;
    if (device.size() < longest || !lies_in(volume.nfs, device)) continue;
    longest = device.size();
    found = rebased(volume.nfs, device, entry.mnt_dir);
  }
  if (!found.empty()) return found;
  throw InputError(
      "{} has not mounted {}, and a job cannot; put `volumes: {{{}: PATH}}` in the site file, with "
      "the path that the nodes have it at",
      node_name(), volume.nfs, volume.name.empty() ? "NAME" : volume.name);
}

fs::path with_sub_path(const fs::path& root, const spec::Volume& volume,
                       const process::Environment& environment) {
  const fs::path inside = spec::expand(volume.sub_path, environment);
  if (inside.empty()) return root;
  if (!lies_in(root / inside, root)) {
    throw InputError("the sub_path {} leaves its volume", quote(inside.native()));
  }
  return root / inside;
}

bool is_ranks_own(const spec::Volume& volume) {
  return volume.source == Source::scratch || volume.source == Source::files;
}

// A program of `node_setup` may have other files at the same mount as the rank.
std::string files_identity(const spec::Volume& volume) {
  std::string text;
  for (const auto& [name, content, secret] : volume.files) {
    text += fmt::format("\n{} {} {} {} {}", name, volume.mode, digest(content), secret.variable,
                        secret.file);
  }
  return text;
}

void write_files(const spec::Volume& volume, const fs::path& directory,
                 const process::Environment& environment) {
  for (const auto& [name, content, secret] : volume.files) {
    const fs::path path = directory / name;
    make_directories(path.parent_path());
    replace_file(path, secret.empty() ? content : spec::secret_bytes(secret, environment),
                 Durability::cached);
    // Only the user's own ranks read it.
    ::chmod(path.c_str(), secret.empty() ? volume.mode : volume.mode & S_IRWXU);
  }
}

}  // namespace

fs::path staged_copy(const spec::JobSpec& job, const spec::Bucket& bucket) {
  return fs::path(job.stage) / "buckets" /
         (split(bucket.path, '/').front() + "-" + digest(bucket.endpoint + " " + bucket.path));
}

fs::path volume_root(const spec::JobSpec& job, const spec::Volume& volume,
                     const process::Environment& environment) {
  if (volume.source == Source::path) return plan::resolve_path(job, volume.path, environment);
  if (volume.source == Source::nfs) return mounted_export(volume);
  if (volume.source == Source::bucket) return staged_copy(job, volume.bucket);
  throw InputError("no site file or manifest defines the volume {}", quote(volume.name));
}

fs::path volume_source(const spec::JobSpec& job, const spec::Volume& volume,
                       const process::Environment& environment) {
  if (is_ranks_own(volume)) return {};
  return with_sub_path(volume_root(job, volume, environment), volume, environment);
}

void require_source(const spec::JobSpec& job, const spec::Volume& volume,
                    const process::Environment& environment, bool create) {
  if (is_ranks_own(volume) || volume.source == Source::bucket) return;
  const fs::path root = volume_root(job, volume, environment);
  std::error_code error;
  if (fs::exists(root, error)) return;
  if (volume.read_only || !lies_in(root, job.directory)) {
    throw InputError("{} has no {} to mount at {}{}", node_name(), root.native(), volume.mount,
                     error ? ": " + error.message() : "");
  }
  if (create) make_directories(root);
}

fs::path rank_directory(const spec::JobSpec& job, const spec::Role& role,
                        const process::Environment& environment) {
  fs::path given = plan::resolve_path(job, job.workdir_of(role), environment);
  if (job.snapshot.empty() || !job.code || !job.code->mount.empty()) return given;
  if (job.code->source == spec::Code::Source::folder) {
    const fs::path folder = plan::resolve_path(job, job.code->from, environment);
    if (lies_in(given, folder) && !lies_in(given, job.snapshot)) {
      return rebased(given, folder, job.snapshot);
    }
  }
  return given == job.directory ? fs::path(job.snapshot) : given;
}

fs::path host_path(const spec::JobSpec& job, const spec::Role& role, const fs::path& path,
                   const process::Environment& environment) {
  std::vector<spec::Volume> volumes = job.volumes_of(role);
  if (job.code && !job.code->mount.empty() && !job.snapshot.empty()) {
    volumes.push_back({.mount = fs::path(job.workdir_of(role)) / job.code->mount,
                       .source = Source::path,
                       .path = spec::escape_variables(job.snapshot)});
  }
  const spec::Volume* deepest = nullptr;
  std::string at;
  for (const spec::Volume& volume : volumes) {
    std::string mount;
    try {
      mount = spec::expand(volume.mount, environment);
    } catch (const InputError&) {
      continue;  // It differs from rank to rank.
    }
    if (mount.size() < at.size() || !lies_in(path, mount)) continue;
    at = mount;
    deepest = &volume;
  }
  if (deepest == nullptr) return path;
  if (is_ranks_own(*deepest)) return {};
  return rebased(path, at, volume_source(job, *deepest, environment));
}

void prepare_source(const Mount& mount) {
  if (std::error_code ignored; fs::exists(mount.source, ignored)) return;
  if (mount.read_only)
    throw InputError("there is no {} to mount at {}", mount.source, mount.target);
  make_directories(mount.source);
}

std::vector<Mount> rank_mounts(const spec::JobSpec& job, const spec::Role& role,
                               const fs::path& own, const process::Environment& environment) {
  std::vector<Mount> mounts;
  for (const spec::Volume& volume : job.volumes_of(role)) {
    const std::string target = plan::resolve_path(job, volume.mount, environment);
    // Manifests ask for this since a container's own is small. The node's is not, and is shared.
    if (volume.source == Source::scratch && target == "/dev/shm") continue;
    fs::path root;
    if (is_ranks_own(volume)) {
      const bool shared = volume.source == Source::scratch && !volume.name.empty();
      root = own / digest(shared ? volume.name : target + files_identity(volume));
      make_directories(root);
      write_files(volume, root, environment);
    } else {
      require_source(job, volume, environment, true);
      root = volume_root(job, volume, environment);
    }
    mounts.push_back({with_sub_path(root, volume, environment), target, volume.read_only});
    // Such a program may yet make it, also as a file.
    if (job.setup_programs.empty()) prepare_source(mounts.back());
  }
  return mounts;
}

}  // namespace sgang::host
