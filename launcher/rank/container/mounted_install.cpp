#include <link.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/rank/container/container.h"

namespace sgang::rank {
namespace {

// Laid out as an installation, since the engine finds its modules from the file that was executed.
constexpr const char* mounted_loader = "/.sgang/libexec/sgang/ld.so";
constexpr const char* mounted_engine = "/.sgang/libexec/sgang/sgang-engine";
constexpr const char* mounted_sgang = "/.sgang/bin/sgang";
constexpr const char* mounted_libraries = "/.sgang/host/";

std::string own_loader() {
  std::string path;
  ::dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* found) {
        if (object->dlpi_addr != _r_debug.r_ldbase) return 0;
        *static_cast<std::string*>(found) = object->dlpi_name;
        return 1;
      },
      &path);
  return fs::canonical(path);
}

// As ldd lists them, which goes on past one that is missing. `opened` are loaded by name.
std::string libraries_of(const std::string& loader, const fs::path& object,
                         const std::string& opened = "") {
  process::Command trace{{loader, object}};
  trace.environment["LD_TRACE_LOADED_OBJECTS"] = "1";
  trace.environment["LD_PRELOAD"] = opened;
  return host::run_tool(trace, "find the libraries of " + object.native());
}

}  // namespace

MountedInstall::MountedInstall(const ContainerConfig& config) {
  const std::string loader = own_loader();
  const fs::path libraries = process::prefix() / "lib";
  mounts_ = {{loader, mounted_loader, true}, {process::sgang_program(), mounted_sgang, true}};
  add_libraries(libraries_of(loader, process::sgang_program()));
  if (config.engine) {
    add_if_present(process::engine_program(), mounted_engine);
    add_if_present(libraries / "sgang", "/.sgang/lib/sgang");
    add_if_present("/etc/libibverbs.d", "/etc/libibverbs.d");
    // Libraries open further ones by name, as cuDNN does its parts, and so does a model's.
    for (const fs::path directory : split(get_env("LD_LIBRARY_PATH").value_or(""), ':')) {
      if (directory.is_absolute()) add_libraries_in(directory);
    }
    add_libraries(libraries_of(loader, process::engine_program()));
    const fs::path compute = libraries / "sgang/libsgang_cuda_compute.so";
    if (config.gpus && fs::exists(compute))
      add_libraries(libraries_of(loader, compute, "libnccl.so.2"));
  } else if (const fs::path library = libraries / "libsgang.so.1";
             !config.python_package.empty() && fs::exists(library)) {
    // One by one, since in a build tree they are links.
    for (const std::string& name : list_directory(config.python_package)) {
      add_if_present(fs::path(config.python_package) / name, fs::path(mounted_python) / name);
    }
    add_if_present(library, "/.sgang/lib/libsgang.so.1");
    add_if_present(libraries / "sgang", "/.sgang/lib/sgang");
    add_libraries(libraries_of(loader, library));
  }
}

void MountedInstall::add_if_present(const fs::path& source, const std::string& target) {
  if (fs::exists(source)) mounts_.push_back({fs::canonical(source), target, true});
}

void MountedInstall::add_libraries_in(const fs::path& directory) {
  std::error_code error;
  const std::string real = fs::canonical(directory, error);
  const auto has_it = [&](const host::Mount& mount) {
    return mount.source == real && mount.target.starts_with(mounted_libraries);
  };
  if (error || !fs::is_directory(real, error) || std::ranges::any_of(mounts_, has_it)) return;
  const std::string inside = fmt::format("{}{}", mounted_libraries, mounts_.size());
  mounts_.push_back({real, inside, true});
  library_path_ += (library_path_.empty() ? "" : ":") + inside;
}

void MountedInstall::add_libraries(const std::string& listing) {
  for (const std::string& line : split(listing, '\n')) {
    const size_t arrow = line.find("=> /");
    if (arrow == std::string::npos) continue;
    const fs::path library = line.substr(arrow + 3, line.rfind(" (") - arrow - 3);
    add_libraries_in(library.parent_path());
    // A link that leaves its directory leads nowhere in the container.
    add_libraries_in(fs::canonical(library).parent_path());
  }
}

std::vector<std::string> MountedInstall::sgang() const {
  return {mounted_loader, "--library-path", library_path_, mounted_sgang};
}

std::vector<std::string> MountedInstall::engine() const {
  return {mounted_loader, "--library-path", library_path_, mounted_engine};
}

void MountedInstall::add_images_libraries(process::Command& engine) {
  const std::string images = spec::value_of(engine.environment, "LD_LIBRARY_PATH");
  if (!images.empty()) engine.arguments.at(2) += ":" + images;
}

}  // namespace sgang::rank
