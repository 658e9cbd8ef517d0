// `sgang zoo`: a directory of the user's own models.

#include <unistd.h>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"
#include "launcher/cli/templates.h"
#include "launcher/job/job_spec.h"

namespace sgang::cli {
namespace {

// In the directory itself, its `build`, and projects directly inside it. Not CMake's own trials, or
// the projects that it fetched.
std::vector<fs::path> built_models(const fs::path& directory) {
  std::vector<fs::path> models;
  const fs::path root = fs::canonical(directory);
  fs::recursive_directory_iterator entry(root, fs::directory_options::skip_permission_denied);
  for (; entry != fs::recursive_directory_iterator(); ++entry) {
    const std::string name = entry->path().filename();
    const fs::path top = *entry->path().lexically_relative(root).begin();
    const bool in_build = top == "build" || fs::exists(root / top / "CMakeLists.txt");
    if (name.starts_with('.') || name == "CMakeFiles" || name == "_deps" || !in_build) {
      entry.disable_recursion_pending();
    }
    if (name.ends_with(".so") && entry->is_regular_file()) models.push_back(entry->path());
  }
  std::ranges::sort(models);
  return models;
}

// Its words go to standard error, which leaves standard output to the paths of the models.
void run_cmake(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "cmake");
  const process::Command command{.arguments = std::move(arguments),
                                 .descriptors = {{STDOUT_FILENO, STDERR_FILENO}}};
  const process::Exit exit = process::wait_for(process::spawn(command));
  if (!exit.ok()) throw Error("cmake {}", exit.text());
}

}  // namespace

int zoo_init(const std::string& directory) {
  const fs::path source = process::prefix() / "share/sgang/model-template";
  const std::vector<std::string> names = list_directory(source);
  if (names.empty()) throw Error("this installation has no {}", source.native());
  copy_templates(source, names, directory);
  return 0;
}

int zoo_build(const std::string& directory, const std::string& image) {
  if (!image.empty()) {
    log_line("warning: --image is ignored: no image is made, and a job names the .so itself");
  }
  if (!fs::exists(fs::path(directory) / "CMakeLists.txt")) {
    throw InputError("there is no CMakeLists.txt in {}; `sgang zoo init` writes one", directory);
  }
  if (!process::find_program("cmake")) {
    throw Error("cmake is not on PATH; install it, or load its module");
  }
  const fs::path source = fs::canonical(directory);
  const fs::path build = source / "build";
  // The package's place is cached, and may be that of another installation.
  run_cmake({"-S", source, "-B", build, "-Usgang_DIR", "-DCMAKE_BUILD_TYPE=Release",
             "-DCMAKE_PREFIX_PATH=" + process::prefix().native()});
  run_cmake({"--build", build});
  const std::vector<fs::path> models = built_models(source);
  if (models.empty()) throw Error("the build in {} made no .so", build.native());
  for (const fs::path& model : models) fmt::print("{}\n", model.native());
  return 0;
}

int zoo_list(const std::string& directory, bool json) {
  if (!fs::is_directory(directory)) throw InputError("there is no directory {}", directory);
  Table table{{"NAME", "MODEL"}};
  Json list = Json::array();
  for (const std::string& name : enum_names<engine::ModelKind>()) {
    table.push_back({name, "built in"});
    list.push_back({{"name", name}, {"path", nullptr}});
  }
  for (const fs::path& path : built_models(directory)) {
    table.push_back({path.stem(), path});
    list.push_back({{"name", path.stem().native()}, {"path", path.native()}});
  }
  if (json) {
    fmt::print("{}\n", dump_json(list, 2));
  } else {
    print_table(table);
  }
  return 0;
}

}  // namespace sgang::cli
