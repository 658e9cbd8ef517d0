#pragma once

#include "launcher/rank/container/config.h"

namespace sgang::rank {

// Where a container has sgang's Python package.
inline constexpr const char* mounted_python = "/.sgang/share/sgang/python";

// sgang's own programs run in any image, on the host's libraries, which are mounted for them.
class MountedInstall {
 public:
  explicit MountedInstall(const ContainerConfig& config);

  const std::vector<host::Mount>& mounts() const { return mounts_; }
  std::vector<std::string> sgang() const;
  std::vector<std::string> engine() const;
  // The host's directories of libraries, as the container has them.
  const std::string& library_path() const { return library_path_; }

  // The loader reads no LD_LIBRARY_PATH beside its own list, and the GPU driver may be found by it.
  static void add_images_libraries(process::Command& engine);

 private:
  void add_if_present(const fs::path& source, const std::string& target);
  void add_libraries_in(const fs::path& directory);
  void add_libraries(const std::string& listing);

  std::vector<host::Mount> mounts_;
  std::string library_path_;
};

// Each of these is one way into an image.
class Container {
 public:
  Container() = default;
  Container(const Container&) = delete;
  Container& operator=(const Container&) = delete;
  virtual ~Container() = default;

  // Empty if the image names none.
  virtual std::string working_directory() const = 0;
  // The words that go before the entry point's arguments.
  virtual std::vector<std::string> entry_point() const = 0;
  // Either moves this process into the container, and gives `command` the image's variables, or
  // changes `command` to one that has `inside` run it there. True for the first.
  virtual bool enter(const std::vector<host::Mount>& mounts, const std::vector<std::string>& inside,
                     process::Command& command) const = 0;
};

// `environment` is the runtime's own.
std::unique_ptr<Container> open_apptainer(const ContainerConfig& config,
                                          const process::Environment& environment);
std::unique_ptr<Container> open_enroot(const ContainerConfig& config,
                                       const process::Environment& environment);

}  // namespace sgang::rank
