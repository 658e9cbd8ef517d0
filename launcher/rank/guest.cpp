#include <link.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/rank/container.h"

namespace sgang::rank {
namespace {

// Laid out as an installation, since the engine finds its modules from the file that was executed.
constexpr const char* guest_loader = "/.sgang/libexec/sgang/ld.so";
constexpr const char* guest_engine = "/.sgang/libexec/sgang/sgang-engine";
constexpr const char* guest_sgang = "/.sgang/bin/sgang";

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

}  // namespace

Guest::Guest(bool engine) {
  const std::string loader = own_loader();
  mounts_ = {{loader, guest_loader, true}, {process::sgang_program(), guest_sgang, true}};
  std::string listing =
      host::run_tool({{loader, "--list", process::sgang_program()}}, "find sgang's libraries");
  if (engine) {
    mounts_.push_back({process::engine_program(), guest_engine, true});
    listing += host::run_tool({{loader, "--list", process::engine_program()}},
                              "find the engine's libraries");
    for (const host::Mount& mount :
         {host::Mount{process::prefix() / "lib/sgang", "/.sgang/lib/sgang", true},
          host::Mount{"/etc/libibverbs.d", "/etc/libibverbs.d", true}}) {
      if (fs::exists(mount.source)) mounts_.push_back(mount);
    }
  }
  std::vector<std::string> inside;
  for (const std::string& line : split(listing, '\n')) {
    const size_t arrow = line.find("=> /");
    if (arrow == std::string::npos) continue;
    const fs::path library = line.substr(arrow + 3, line.rfind(" (") - arrow - 3);
    const std::string directory = fs::canonical(library.parent_path());
    if (std::ranges::count(mounts_, directory, &host::Mount::source) > 0) continue;
    inside.push_back(fmt::format("/.sgang/host/{}", inside.size()));
    mounts_.push_back({directory, inside.back(), true});
  }
  library_path_ = join(inside, ":");
}

std::vector<std::string> Guest::sgang() const {
  return {guest_loader, "--library-path", library_path_, guest_sgang};
}

// Apptainer puts the GPU driver's libraries in the last.
std::vector<std::string> Guest::engine() const {
  return {guest_loader, "--library-path", library_path_ + ":/.singularity.d/libs", guest_engine};
}

}  // namespace sgang::rank
