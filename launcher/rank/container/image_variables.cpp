#include "launcher/rank/container/image_variables.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/rank/container/container.h"

namespace sgang::rank {
namespace {

using Directories = std::vector<std::string>;

// Where Apptainer's --nv and --rocm put the GPU driver's libraries.
constexpr const char* driver_directory = "/.singularity.d/libs";

Directories directories_in(const process::Environment& environment, const std::string& name) {
  const std::string value = spec::value_of(environment, name);
  return value.empty() ? Directories() : split(value, ':');
}

void append_missing(const Directories& more, Directories& directories) {
  for (const std::string& directory : more) {
    if (std::ranges::count(directories, directory) == 0) directories.push_back(directory);
  }
}

// In PATH: "/more:${PATH}", the image's is meant. An empty value has left an empty place.
std::string with_images_part(const std::string& value, const std::string& hosts,
                             const std::string& images) {
  const size_t at = (":" + value + ":").find(":" + hosts + ":");
  if (at == std::string::npos || value.empty()) return value;
  Directories parts{value.substr(0, at == 0 ? 0 : at - 1), images,
                    value.substr(std::min(at + hosts.size() + 1, value.size()))};
  // An empty place would stand for the working directory.
  std::erase(parts, "");
  return join(parts, ":");
}

}  // namespace

void force_variables(const ContainerConfig& config, const process::Environment& ranks,
                     process::Environment& environment) {
  const process::Environment image = environment;
  // What the runtime has not passed on, as with --cleanenv.
  for (const auto& [name, value] : ranks) {
    if (name.starts_with("SGANG_")) environment[name] = value;
  }
  for (const std::string& name : config.forced) {
    if (!ranks.contains(name)) {
      environment.erase(name);
    } else if (const auto hosts = config.host_values.find(name);
               hosts != config.host_values.end()) {
      environment[name] =
          with_images_part(ranks.at(name), hosts->second, spec::value_of(image, name));
    } else {
      environment[name] = ranks.at(name);
    }
  }
  // Without it CUDA finds no driver, and many a script then trains on the CPU without a word.
  if (std::ranges::count(directories_in(image, "LD_LIBRARY_PATH"), driver_directory) > 0) {
    Directories libraries = directories_in(environment, "LD_LIBRARY_PATH");
    append_missing({driver_directory}, libraries);
    environment["LD_LIBRARY_PATH"] = join(libraries, ":");
  }
  if (config.python_package.empty()) return;
  Directories modules = directories_in(environment, "PYTHONPATH");
  if (environment.contains("PYTHONPATH"))
    append_missing(directories_in(image, "PYTHONPATH"), modules);
  // The package looks for its library from where it is, which only the mounted one can.
  std::erase(modules, config.python_package);
  append_missing({mounted_python}, modules);
  environment["PYTHONPATH"] = join(modules, ":");
}

void avoid_peeking(process::Environment& environment) {
  environment.merge(process::Environment{{"UCX_POSIX_USE_PROC_LINK", "n"},
                                         {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
                                         {"OMPI_MCA_smsc", "^cma"},
                                         {"PMIX_MCA_psec", "native"},
                                         {"PMIX_MCA_gds", "hash"}});
  std::string& transports = environment["UCX_TLS"];
  if (transports.empty())
    transports = "^cma";
  else if (transports.starts_with('^') && !transports.ends_with("cma"))
    transports += ",cma";
}

}  // namespace sgang::rank
