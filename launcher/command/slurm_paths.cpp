#include "launcher/command/slurm_paths.h"

#include "base/error.h"
#include "base/text.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

// Those of the plugin pyxis, whose paths may be an image's name, a list, or inside the container.
constexpr std::string_view pyxis_paths =
    "container-image container-mounts container-save container-workdir";

std::string without_patterns(std::string_view option, const std::string& text) {
  if (!has_patterns(option)) return text;
  // Slurm sees no pattern in a name that has a backslash anywhere.
  if (text.find('\\') != std::string::npos) {
    throw InputError("Slurm would misread the backslash in {}; give a path elsewhere", text);
  }
  return join(split(text, '%'), "%%");
}

bool is_relative_path(std::string_view option, std::string_view value) {
  if (value.starts_with('/') || is_one_of(pyxis_paths, option)) return false;
  if (is_one_of("exclude nodelist", option)) return value.find('/') != value.npos;
  // A number is a descriptor.
  return option != "bcast-exclude" && (option != "export-file" || !to_number<int>(value));
}

}  // namespace

bool may_name_path(std::string_view option) {
  return has_patterns(option) || is_one_of(pyxis_paths, option) ||
         is_one_of(
             "bbf bcast-exclude container epilog exclude export-file nodefile nodelist prolog "
             "task-epilog task-prolog",
             option);
}

bool has_patterns(std::string_view option) { return is_one_of("output error input", option); }

std::string slurm_path(std::string_view option, std::string_view text, const std::string& directory,
                       const Environment& environment) {
  Environment values;
  for (const std::string& name : variables_in(text)) {
    const auto set = environment.find(name);
    if (set != environment.end()) values[name] = without_patterns(option, set->second);
  }
  std::string value = expand(text, values);
  if (value.empty() && !text.empty()) throw InputError("{} comes to nothing", quote(text));
  if (value.empty() || !is_relative_path(option, value)) return value;
  return without_patterns(option, directory) + "/" + value;
}

std::string srun_path(std::string_view option, std::string_view text, const std::string& directory,
                      const Environment& environment) {
  std::string value = expand(text, environment);
  const bool is_stream = has_patterns(option) && (lower(value) == "all" || to_number<int>(value));
  if (is_stream || lower(value) == "none") return value;
  return slurm_path(option, text, directory, environment);
}

std::optional<std::string> output_directory(std::string_view option, std::string_view path) {
  if (!is_one_of("output error", option) || !path.starts_with('/') ||
      path.find('\\') != path.npos) {
    return std::nullopt;
  }
  path = path.substr(0, path.rfind('/') + 1);
  std::string directory;
  for (size_t at = 0; at < path.size(); ++at) {
    directory += path[at];
    if (path[at] != '%') continue;
    if (path[++at] != '%') return std::nullopt;
  }
  return directory;
}

}  // namespace sgang::spec
