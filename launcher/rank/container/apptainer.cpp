#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/host/scratch.h"
#include "launcher/rank/container/container.h"

namespace sgang::rank {
namespace {

// --mount is a line of CSV, so unlike --bind it can hold any path.
std::string csv_field(const std::string& text) {
  return '"' + join(split(text, '"'), "\"\"") + '"';
}

class Apptainer final : public Container {
 public:
  Apptainer(const ContainerConfig& config, process::Environment environment)
      : config_(config), environment_(std::move(environment)) {}

  // Apptainer ignores a Docker image's, but keeps its configuration in the SIF.
  std::string working_directory() const override {
    for (const std::string& line : split(sif({"list"}), '\n')) {
      if (line.find("JSON") == std::string::npos) continue;
      const Json json =
          Json::parse(sif({"dump", std::string(trim(split(line, '|').front()))}), nullptr, false);
      if (json.is_object() && json.contains("WorkingDir")) return json.value("WorkingDir", "");
    }
    return "";
  }

  std::vector<std::string> entry_point() const override { return {"/.singularity.d/runscript"}; }

  bool enter(const std::vector<host::Mount>& mounts, const std::vector<std::string>& inside,
             process::Command& command) const override {
    std::vector<std::string> words{config_.runtime.program, "--silent", "exec", "--pwd", "/"};
    if (config_.gpus && fs::exists("/dev/nvidiactl")) words.emplace_back("--nv");
    if (config_.gpus && fs::exists("/dev/kfd")) words.emplace_back("--rocm");
    for (const auto& [source, target, read_only] : mounts) {
      words.push_back(fmt::format("--mount=type=bind,{},{}{}", csv_field("source=" + source),
                                  csv_field("destination=" + target), read_only ? ",ro" : ""));
    }
    // The host's would hide the /root in which many a pod has its program.
    if (!config_.layer.empty() && spec::value_of(environment_, "HOME") == "/root")
      words.emplace_back("--no-home");
    if (wants_layer()) words.push_back(layer_option());
    words.insert(words.end(), config_.runtime_args.begin(), config_.runtime_args.end());
    words.push_back(config_.image);
    words.insert(words.end(), inside.begin(), inside.end());
    command.arguments.insert(command.arguments.begin(), words.begin(), words.end());
    // Or a shell would evaluate the variables, and the entry point's arguments.
    command.environment["APPTAINER_NO_EVAL"] = command.environment["SINGULARITY_NO_EVAL"] = "1";
    return false;
  }

 private:
  // Unless the job's or the site's own options see to it.
  bool wants_layer() const {
    return !config_.layer.empty() && std::ranges::none_of(config_.runtime_args, [](auto& word) {
      return word.starts_with("--overlay") || word.starts_with("--writable") || word == "-o" ||
             word == "-w" || word == "--compat";
    });
  }

  // With setuid only root may use a directory, and others get the little room that the site allows.
  std::string layer_option() const {
    const std::string build =
        process::capture({{config_.runtime.program, "buildcfg"}, environment_}).out;
    if (build.find("SUID_INSTALL=0") == std::string::npos ||
        config_.layer.find_first_of(",:") != std::string::npos) {
      return "--writable-tmpfs";
    }
    // A rank that starts again has the image as it was, like a pod.
    host::remove_tree(config_.layer);
    make_directories(config_.layer);
    return "--overlay=" + config_.layer;
  }

  // Nothing for an image that is no SIF.
  std::string sif(std::vector<std::string> words) const {
    if (fs::is_directory(config_.image)) return "";
    words.insert(words.begin(), {config_.runtime.program, "sif"});
    words.push_back(config_.image);
    return process::capture({words, environment_}).out;
  }

  const ContainerConfig& config_;
  process::Environment environment_;
};

}  // namespace

std::unique_ptr<Container> open_apptainer(const ContainerConfig& config,
                                          const process::Environment& environment) {
  return std::make_unique<Apptainer>(config, environment);
}

}  // namespace sgang::rank
