#include <algorithm>

#include "base/text.h"
#include "launcher/command/dialects/dialects.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {
namespace {

constexpr OptionSyntax accelerate_syntax{
    .style = OptionSyntax::Style::exact,
    .flags =
        "help|h quiet|q cpu multi-gpu tpu ipex use-xpu enable-cpu-affinity dynamo-use-fullgraph "
        "dynamo-use-dynamic dynamo-use-regional-compilation use-deepspeed use-fsdp use-tp "
        "use-parallelism-config use-megatron-lm same-network module|m no-python tpu-cluster "
        "no-tpu-cluster tpu-use-sudo downcast-bf16 fp8-use-autocast-during-eval debug",
    .values =
        "config-file mixed-precision num-processes num-machines num-cpu-threads-per-process "
        "dynamo-* gpu-ids machine-rank main-process-ip main-process-port tee|t log-dir role "
        "rdzv-backend rdzv-conf max-restarts monitor-interval vm env main-training-function "
        "deepspeed-* zero* offload-* gradient-* fsdp-* megatron-lm-* fp8-* aws-* mpirun-* "
        "parallelism-config-* tp-size"};

// With these and --cpu it starts one process and expects another launcher to start the rest.
constexpr std::string_view plain_cpu_options =
    "cpu quiet debug module no-python mixed-precision num-processes num-machines machine-rank "
    "num-cpu-threads-per-process main-process-ip main-process-port same-network rdzv-backend "
    "rdzv-conf max-restarts monitor-interval role tee dynamo-backend dynamo-mode";

// The file of --config_file, or else the one that `accelerate config` has saved.
yaml::Node read_accelerate_file(LauncherReader& reader) {
  std::string path = reader.value("config-file").value_or("");
  std::optional<std::string> text = reader.file("config-file");
  if (!reader.has("config-file") && !reader.has("cpu") && reader.setting.read) {
    const auto either = [&](const char* name, const std::string& otherwise) {
      const std::string value = value_of(reader.setting.environment, name);
      return value.empty() ? otherwise : value;
    };
    const std::string cache = either("XDG_CACHE_HOME", either("HOME", "") + "/.cache");
    path = either("HF_HOME", cache + "/huggingface") + "/accelerate/default_config.yaml";
    text = reader.setting.read(path);
  }
  try {
    return text ? yaml::parse(*text, path) : yaml::Node{};
  } catch (const InputError& error) {
    reader.reject("{}", error.what());
    return {};
  }
}

// The command's own options come later, and win. The file's addresses and machine_rank are not
// taken: nearly every file has them, for the machine that it was written on.
void add_saved_options(LauncherReader& reader, const yaml::Node& saved) {
  std::vector<LauncherOption>& options = reader.launcher.options;
  const auto add = [&](const std::string& name, const yaml::Node& setting) {
    const std::string typed = fmt::format("{} ({})", setting.key, setting.location.text());
    options.insert(options.begin(), {.name = name, .typed = typed, .values = {setting.text}});
  };
  for (const yaml::Node& setting : saved.children) {
    if (setting.kind == yaml::Node::Kind::null) continue;
    // `accelerate config default` writes 1 for a machine with no GPU, such as a login node.
    const bool counts = !is_one_of("1 -1", setting.text);
    if (setting.key == "num_processes" && counts) add("num-processes", setting);
    if (setting.key == "num_machines" && counts) add("num-machines", setting);
    if (setting.key == "gpu_ids") add("gpu-ids", setting);
    if (setting.key == "rdzv_backend") add("rdzv-backend", setting);
    if (const yaml::Node* hosts = setting.find("mpirun_hostfile")) add("mpirun-hostfile", *hosts);
  }
}

bool accelerate_uses_gpus(const LauncherReader& reader, const yaml::Node& saved) {
  if (reader.has("cpu") || reader.has("tpu")) return false;
  if (std::ranges::any_of(reader.launcher.options, [](const LauncherOption& option) {
        return is_one_of("multi-gpu use-deepspeed use-fsdp use-megatron-lm", option.name);
      })) {
    return true;
  }
  if (const yaml::Node* cpu = saved.find("use_cpu"); cpu != nullptr && lower(cpu->text) == "true")
    return false;
  const yaml::Node* const type = saved.find("distributed_type");
  if (type == nullptr || lower(type->text) == "no")
    return reader.launcher.ranks + reader.launcher.per_node > 1 ||
           reader.value("gpu-ids").value_or("all") != "all";
  return is_one_of("multi_gpu fsdp deepspeed megatron_lm", lower(type->text));
}

void read_accelerate_counts(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  launcher.ranks = reader.number("num-processes").value_or(0);
  launcher.nodes = reader.number("num-machines").value_or(0);
  if (!reader.has("num-processes") && !reader.has("cpu")) {
    const std::string ids = reader.value("gpu-ids").value_or("all");
    if (ids == "all") launcher.counts = Launcher::Counts::gpus_if_any;
    if (ids != "all") launcher.per_node = static_cast<int>(split(ids, ',').size());
    return;
  }
  if (launcher.nodes == 0) return;
  // It rounds down.
  launcher.per_node = launcher.ranks / launcher.nodes;
  if (launcher.ranks % launcher.nodes != 0) {
    reader.reject("accelerate launch cannot share {} {} evenly among {} {}",
                  launcher.spelling("num-processes"), launcher.ranks,
                  launcher.spelling("num-machines"), launcher.nodes);
  }
}

}  // namespace

void read_accelerate(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  reader.read_options(accelerate_syntax);
  // It reads its own options, whichever its release has.
  launcher.unsupported.clear();
  const bool plain_cpu = reader.has("cpu") && std::ranges::all_of(launcher.options, [](auto& one) {
                           return is_one_of(plain_cpu_options, one.name);
                         });
  const yaml::Node saved = read_accelerate_file(reader);
  add_saved_options(reader, saved);
  read_accelerate_counts(reader);
  launcher.uses_gpus = accelerate_uses_gpus(reader, saved);
  if (reader.has("multi-gpu") && launcher.ranks == 1)
    reader.reject("accelerate launch's --multi_gpu needs at least 2 processes");

  const bool unknown = launcher.counts_by_variable;
  launcher.restarts = reader.number("max-restarts", 0).value_or(0);
  launcher.node_rank = reader.number("machine-rank", 0);
  launcher.counts_by_variable = unknown;
  launcher.static_rendezvous =
      !reader.has("rdzv-backend") || reader.value("rdzv-backend") == "static";
  launcher.master = reader.value("main-process-ip").value_or("");

  reader.leave_to_launcher("tpu mpirun-hostfile");
  if (reader.has("tee")) reader.leave_to_launcher("log-dir");
  reader.choose_start();
  reader.set_variables("role=ROLE_NAME max-restarts=TORCHELASTIC_MAX_RESTARTS");
  if (!plain_cpu) {
    launcher.starts = Launcher::Starts::itself;
    return;
  }
  launcher.environment["ACCELERATE_MIXED_PRECISION"] = "no";
  reader.set_variables(
      "mixed-precision=ACCELERATE_MIXED_PRECISION dynamo-backend=ACCELERATE_DYNAMO_BACKEND "
      "dynamo-mode=ACCELERATE_DYNAMO_MODE num-cpu-threads-per-process=OMP_NUM_THREADS "
      "cpu=ACCELERATE_USE_CPU=True debug=ACCELERATE_DEBUG_MODE=true");
}

}  // namespace sgang::spec
