#include "launcher/import/elasticdl/elasticdl.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"
#include "launcher/jobfile/field.h"
#include "launcher/jobfile/keys/train_keys.h"

namespace sgang::import {
namespace {

constexpr std::string_view other_models =
    "write it in C++, starting from `sgang zoo init`, or run your own program from a job file with "
    "framework: tensorflow";

// Each flag is taken once. Those that are left at the end are warned about.
class ElasticTranslator {
 public:
  ElasticTranslator(std::map<std::string, std::string> given, fs::path directory)
      : given_(std::move(given)), directory_(std::move(directory)) {}

  ElasticJob translate() {
    if (take("--job_command")) {
      refuse("--job_command",
             "put the command in a job file, with framework: tensorflow or pytorch");
    }
    set("--job_name", "name", required("--job_name"));
    workers_ = number("--num_workers", 1, 100'000).value_or(2);
    const uint64_t servers = choose_servers();
    role("worker", "--num_workers", workers_);
    if (servers != 0) role("ps", "--num_ps_pods", servers);
    model();
    refuse_what_changes_training();
    data();
    servers != 0 ? parameter_servers() : allreduce();
    checkpoints();
    variables();
    image();
    volumes();
    if (const auto tries = number("--relaunch_on_worker_failure", 0, 1'000'000)) {
      set("--relaunch_on_worker_failure", "restart.max", *tries);
    }
    for (const auto& [flag, value] : given_) warn(flag, "is ignored: " + why_idle(flag));
    return std::move(job_);
  }

 private:
  [[noreturn]] static void refuse(std::string_view flag, std::string_view cause) {
    throw InputError("{}: {}", flag, cause);
  }

  void warn(std::string_view flag, std::string_view text) {
    job_.warnings.push_back(fmt::format("warning: {} {}", flag, text));
  }

  void set(const std::string& flag, std::string_view key, const auto& value) {
    job_.keys.push_back({flag, split(key, '.'), fmt::format("{}", value)});
  }

  // An empty value is ElasticDL's default for text, and so counts as none.
  std::optional<std::string> take(const std::string& flag) {
    const auto found = given_.extract(flag);
    return found && !found.mapped().empty() ? std::optional(found.mapped()) : std::nullopt;
  }

  std::string required(const std::string& flag) {
    auto value = take(flag);
    if (!value) throw InputError("sgang train needs {}", flag);
    return *value;
  }

  // Calls `read` with the flag as a spec::Field, for a job file's spellings and messages.
  template <typename Read>
  auto take_as(const std::string& flag, const Read& read) {
    const auto text = take(flag);
    yaml::Node node;
    node.kind = yaml::Node::Kind::scalar;
    node.location.source = std::make_shared<const std::string>(flag);
    node.text = text.value_or("");
    return text ? std::optional(read(spec::Field(node, "it"))) : std::nullopt;
  }

  std::optional<uint64_t> number(const std::string& flag, uint64_t least, uint64_t most) {
    return take_as(flag, [&](const spec::Field& field) { return field.whole(least, most); });
  }

  bool is_on(const std::string& flag) {
    const auto read = [](const spec::Field& field) {
      const std::string word = lower(field.text());
      if (word == "t" || word == "y" || word == "f" || word == "n") {
        return word == "t" || word == "y";
      }
      return field.boolean();
    };
    return take_as(flag, read).value_or(false);
  }

  // The shell leaves a ~ after "=" alone, and the job's reader knows what it means.
  std::string path(const std::string& text) const {
    return spec::escape_variables(text.starts_with('~') ? text : (directory_ / text).native());
  }

  uint64_t choose_servers() {
    const auto strategy = take_as("--distribution_strategy", [](const spec::Field& field) {
      return field.choice({"parameterserverstrategy", "allreducestrategy", "local"});
    });
    if (strategy == "local" && std::exchange(workers_, 1) > 1) {
      warn("--distribution_strategy=Local", "runs one worker");
    }
    if (strategy && strategy != "parameterserverstrategy") return 0;
    const uint64_t servers = number("--num_ps_pods", 0, 100'000).value_or(0);
    if (servers == 0 && strategy) {
      warn("--num_ps_pods", "is 0, so the strategy is allreduce, as in ElasticDL");
    }
    return servers;
  }

  void role(const std::string& name, const std::string& count_flag, uint64_t replicas) {
    const std::string section = "roles." + name;
    set(count_flag, section + ".replicas", replicas);
    const std::string flag = "--" + name + "_resource_request";
    std::vector<std::string> seen;
    for (const std::string& item : split(take(flag).value_or("cpu=1,memory=4096Mi"), ',')) {
      const std::vector<std::string> pair = split(item, '=');
      if (trim(item).empty()) continue;
      if (pair.size() != 2 || trim(pair[1]).empty()) {
        refuse(flag, quote(item) + " is not NAME=AMOUNT, as in cpu=1,memory=1024Mi,gpu=1");
      }
      std::string kind = lower(trim(pair[0]));
      const std::string amount(trim(pair[1]));
      if (kind.ends_with("/gpu") || kind.starts_with("nvidia.com/")) kind = "gpu";
      if (std::ranges::count(seen, kind) > 0) refuse(flag, kind + " is given twice");
      seen.push_back(kind);
      if (kind == "cpu") {
        set(flag, section + ".cpus", whole_cpus(flag, amount));
      } else if (kind == "memory" || kind == "gpu") {
        set(flag, section + (kind == "gpu" ? ".gpus" : ".memory"), amount);
      } else if (kind == "disk" || kind == "ephemeral-storage") {
        warn(flag, fmt::format("has {}, which is ignored", kind));
      } else {
        refuse(flag, fmt::format("there is no resource {}; {}", quote(kind),
                                 suggest(kind, {"cpu", "memory", "gpu", "disk"})));
      }
    }
    // Kubernetes gives a pod the GPUs of its limit.
    const auto limit = given_.find("--" + name + "_resource_limit");
    if (limit != given_.end() && std::ranges::count(seen, "gpu") == 0 &&
        lower(limit->second).find("gpu=") != std::string::npos &&
        lower(limit->second).find("gpu=0") == std::string::npos) {
      refuse(limit->first, "a replica gets only what it requests, so ask for the GPU in " + flag);
    }
  }

  // Slurm has no fractions of one.
  static double whole_cpus(const std::string& flag, std::string_view amount) {
    const bool thousandths = amount.ends_with('m');
    const auto cpus = spec::parse_real(amount.substr(0, amount.size() - (thousandths ? 1 : 0)));
    if (!cpus || *cpus <= 0 || (thousandths && spec::may_mark_thousands(amount)))
      refuse(flag, "cpu must be such as 2, 0.5 or 250m, not " + quote(amount));
    return std::ceil(*cpus / (thousandths ? 1000 : 1));
  }

  void model() {
    const std::string flag = "--model_def";
    const std::string name = required(flag);
    if (std::ranges::count(enum_names<engine::ModelKind>(), lower(name)) > 0)
      return set(flag, "train.model", lower(name));
    if (spec::names_a_library(name)) return library(name);
    const bool digits = name.find("mnist") != std::string::npos;
    refuse(flag,
           fmt::format("sgang runs no Keras code, so it cannot train {}. Name {} or a .so{}; for "
                       "another model, {}",
                       quote(name), join(enum_names<engine::ModelKind>(), ", "),
                       digits ? " (cnn is the nearest to ElasticDL's MNIST model, with --set "
                                "train.optimizer.type=sgd --set train.optimizer.lr=0.01)"
                              : "",
                       other_models));
  }

  // Each of these is taken only with ElasticDL's default.
  void refuse_what_changes_training() {
    const auto differs = [&](const std::string& flag, const std::string& usual) {
      const auto given = given_.find(flag);
      return given != given_.end() && !given->second.empty() && lower(given->second) != usual;
    };
    for (const std::string name : {"loss", "optimizer", "feed", "dataset_fn", "eval_metrics_fn",
                                   "callbacks", "custom_data_reader"}) {
      if (!differs("--" + name, name)) continue;
      refuse("--" + name,
             fmt::format("it names a function of a Keras model's, and sgang runs no Keras code; {}",
                         name == "optimizer"
                             ? "use --set train.optimizer.type=... and train.optimizer.lr=..."
                             : "for a model with its own, " + std::string(other_models)));
    }
    struct Rule {
      const char* flag;
      const char* usual;
      const char* cause;
    };
    for (const auto& [flag, usual, cause] : std::initializer_list<Rule>{
             {"--custom_training_loop", "false", "run your own loop from a job file"},
             {"--data_reader_params", "",
              "the engine reads the data itself; see --set train.label=..."},
             {"--model_params", "",
              "it is for a .so; a built-in model takes --set train.KEY=VALUE"},
             {"--get_model_steps", "1",
              "a worker here takes the servers' weights for every gradient"},
             {"--sync_version_tolerance", "0",
              "synchronous servers here take no stale gradient; see --use_async"},
             {"--output", "",
              "no model would be written there; use --checkpoint_dir, and then `sgang checkpoint "
              "export`"}}) {
      if (differs(flag, usual)) refuse(flag, cause);
    }
  }

  void library(const std::string& name) {
    has_library_ = true;
    const auto zoo = given_.find("--model_zoo");
    std::error_code ignored;
    const bool in_zoo = zoo != given_.end() && fs::exists(directory_ / zoo->second / name, ignored);
    set("--model_def", "train.model",
        path(in_zoo ? (fs::path(take("--model_zoo").value_or("")) / name).native() : name));
    for (const std::string& item : split(take("--model_params").value_or(""), ';')) {
      if (trim(item).empty()) continue;
      const size_t equals = item.find('=');
      const std::string key(trim(std::string_view(item).substr(0, equals)));
      if (equals == std::string::npos || key.empty()) {
        refuse("--model_params", quote(item) + " is not NAME=VALUE");
      }
      const std::string value(trim(std::string_view(item).substr(equals + 1)));
      job_.keys.push_back({"--model_params", {"train", "options", key}, value});
    }
  }

  void data() {
    set("--training_data", "train.data", path(required("--training_data")));
    if (const auto test = take("--validation_data")) {
      set("--validation_data", "train.test_data", path(*test));
    }
    if (const uint64_t steps = number("--max_step", 0, spec::most_steps).value_or(0); steps != 0) {
      if (take("--num_epochs")) {
        refuse("--max_step",
               "with --num_epochs the job would end at the earlier of the two, and sgang takes one "
               "of them");
      }
      set("--max_step", "train.steps", steps);
    } else if (const auto epochs = take("--num_epochs")) {
      set("--num_epochs", "train.epochs", *epochs);
    }
    if (const uint64_t every = number("--evaluation_steps", 0, spec::most_steps).value_or(0);
        every != 0) {
      set("--evaluation_steps", "train.evaluate_every", every);
    }
  }

  void batch_of(uint64_t minibatches) {
    const uint64_t size = number("--minibatch_size", 1, spec::most_samples).value_or(64);
    set("--minibatch_size", "train.batch", size * minibatches);
  }

  void allreduce() { batch_of(workers_); }

  void parameter_servers() {
    set("--num_ps_pods", "train.strategy", "ps");
    const uint64_t gradients = number("--grads_to_wait", 1, spec::most_samples).value_or(1);
    if (!is_on("--use_async")) {
      batch_of(gradients);
      return set("--grads_to_wait", "train.ps.grads_to_wait", gradients);
    }
    if (gradients > 1) warn("--grads_to_wait", "is 1 with --use_async, as in ElasticDL");
    batch_of(1);
    set("--use_async", "train.ps.async", true);
    if (is_on("--lr_staleness_modulation")) {
      set("--lr_staleness_modulation", "train.ps.scale_lr", true);
    }
  }

  void checkpoints() {
    const auto directory = take("--checkpoint_dir");
    if (directory) set("--checkpoint_dir", "checkpoint.dir", path(*directory));
    if (const auto first = take("--checkpoint_dir_for_init"); first && first != directory) {
      refuse("--checkpoint_dir_for_init",
             "a job continues from the newest of sgang's checkpoints in --checkpoint_dir; give the "
             "directory there, or a copy of it");
    }
    const uint64_t every = number("--checkpoint_steps", 0, spec::most_steps).value_or(0);
    if (every != 0) set("--checkpoint_steps", "checkpoint.every", every);
    constexpr uint64_t all = 1'000'000;
    if (const auto keep = number("--keep_checkpoint_max", 0, all); keep || every != 0) {
      set("--keep_checkpoint_max", "checkpoint.keep", keep.value_or(0) == 0 ? all : *keep);
    }
  }

  // A value may hold commas, so only one that is followed by NAME= ends it.
  void variables() {
    const size_t first = job_.keys.size();
    for (const std::string& item : split(take("--envs").value_or(""), ',')) {
      const size_t equals = item.find('=');
      const std::string name(trim(std::string_view(item).substr(0, equals)));
      if (equals != std::string::npos && spec::is_variable_name(name)) {
        job_.keys.push_back(
            {"--envs", {"env", name}, spec::escape_variables(item.substr(equals + 1))});
      } else if (job_.keys.size() > first) {
        job_.keys.back().value += "," + spec::escape_variables(item);
      } else if (!item.empty()) {
        refuse("--envs", "it must be as NAME=VALUE,OTHER=VALUE");
      }
    }
  }

  // ElasticDL's image holds ElasticDL, which the engine does not need.
  void image() {
    const std::string flag = given_.contains("--worker_image") ? "--worker_image" : "--image_name";
    const auto name = take(flag);
    if (!name) return;
    const bool never = lower(take("--image_pull_policy").value_or("")) == "never";
    if (std::error_code ignored; fs::exists(directory_ / *name, ignored)) {
      set(flag, "image.uri", path(*name));
    } else if (never) {
      if (has_library_) {
        refuse(flag,
               "it is no file, and is never to be pulled, so the model's library would run "
               "without it; give an image's file, or leave out the flag to run on the host");
      }
      return warn(flag, "is no file, and is never to be pulled, so the job runs on the host");
    } else {
      set(flag, "image.uri", *name);
    }
    set(flag, "image.fallback", "host");
    has_image_ = true;
  }

  // As "host_path=/a,mount_path=/b;claim_name=c,mount_path=/d,sub_path=e".
  void volumes() {
    const std::string flag = "--volume";
    for (const std::string& text : split(take(flag).value_or(""), ';')) {
      if (trim(text).empty()) continue;
      std::map<std::string, std::string> keys;
      for (const std::string& item : split(text, ',')) {
        const size_t equals = item.find('=');
        const std::string key(trim(std::string_view(item).substr(0, equals)));
        const std::string value(trim(std::string_view(item).substr(equals + 1)));
        const std::vector<std::string> names{"claim_name", "host_path", "mount_path", "sub_path",
                                             "type"};
        if (trim(item).empty()) continue;
        if (equals == std::string::npos || std::ranges::count(names, key) == 0) {
          refuse(flag, fmt::format("it has no {}; {}", quote(key), suggest(key, names)));
        }
        if (!keys.emplace(key, value).second)
          refuse(flag, key + " is given twice; put ; between volumes");
      }
      if (!keys.contains("mount_path") ||
          keys.contains("claim_name") == keys.contains("host_path")) {
        refuse(flag, "each volume needs mount_path, and one of claim_name and host_path");
      }
      if (keys.contains("host_path") && keys["host_path"] == keys["mount_path"] &&
          !keys.contains("sub_path") && !has_image_) {
        warn(flag, fmt::format("changes nothing for {}, which the nodes have there already",
                               keys["host_path"]));
        continue;
      }
      Json& volume =
          volumes_.emplace_back(Json{{"mount", spec::escape_variables(keys["mount_path"])}});
      if (keys.contains("claim_name")) volume["name"] = keys["claim_name"];
      if (keys.contains("host_path")) volume["path"] = path(keys["host_path"]);
      if (keys.contains("sub_path")) volume["sub_path"] = spec::escape_variables(keys["sub_path"]);
    }
    if (!volumes_.empty()) job_.keys.push_back({flag, {"volumes"}, dump_json(volumes_), true});
  }

  static std::string why_idle(const std::string& flag) {
    const auto has = [&](const char* part) { return flag.find(part) != std::string::npos; };
    if (flag == "--image_name") return "--worker_image is the one that the ranks run in";
    if (flag == "--image_pull_policy") return "the job has no image";
    if (has("docker")) return "no image is built";
    if (has("master_")) return "there is no master to place";
    if (has("_limit")) return "a replica is limited to what it requests";
    if (flag == "--model_zoo") return "the model does not come from there";
    if (flag == "--num_minibatches_per_task") return "a task is one minibatch";
    if (flag == "--lr_staleness_modulation") return "it is for --use_async, with servers";
    if (std::ranges::count(elasticdl_flags(), flag, &ElasticFlag::name) > 0) {
      return "the job has no parameter servers";
    }
    return "it has no meaning here";
  }

  std::map<std::string, std::string> given_;
  fs::path directory_;
  uint64_t workers_ = 0;
  bool has_library_ = false;
  bool has_image_ = false;
  Json volumes_ = Json::array();
  ElasticJob job_;
};

}  // namespace

const std::vector<ElasticFlag>& elasticdl_flags() {
  static const std::vector<ElasticFlag> flags{
      {"--job_name", "Required"},
      {"--model_def", "mlp, cnn, bert or a .so. Required"},
      {"--model_zoo", "A directory in which to look for the .so"},
      {"--model_params", "Options for the .so, as \"a=1; b=2\""},
      {"--training_data", "A file or a directory. Required"},
      {"--validation_data", "What to evaluate on"},
      {"--num_epochs", "Passes over the data (1)"},
      {"--max_step", "The step to stop at, in place of epochs"},
      {"--minibatch_size", "Samples in one worker's gradient (64)"},
      {"--evaluation_steps", "Steps between evaluations"},
      {"--distribution_strategy", "ParameterServerStrategy, AllreduceStrategy or Local"},
      {"--num_workers", "How many workers (2)"},
      {"--num_ps_pods", "How many parameter servers (0, which means allreduce)"},
      {"--worker_resource_request", "For each worker (cpu=1,memory=4096Mi); also gpu=1"},
      {"--ps_resource_request", "For each server (cpu=1,memory=4096Mi)"},
      {"--grads_to_wait", "Gradients in a synchronous step (1)"},
      {"--use_async", "Apply each gradient as it comes", true},
      {"--lr_staleness_modulation", "Divide the learning rate by the staleness", true},
      {"--checkpoint_dir", "Where checkpoints go"},
      {"--checkpoint_steps", "Steps between checkpoints"},
      {"--keep_checkpoint_max", "How many to keep; 0 for all"},
      {"--relaunch_on_worker_failure", "Restarts before the job fails"},
      {"--envs", "Variables, as A=1,B=2"},
      {"--image_name", "The image to run in, where there is a container runtime"},
      {"--worker_image", "The same; it wins over --image_name"},
      {"--image_pull_policy", "With Never, only an image that is a file is used"},
      {"--volume", "As host_path=/a,mount_path=/b;claim_name=NAME,mount_path=/c"},
      {"--yaml", "Write the job file there, and submit nothing"}};
  return flags;
}

const std::vector<std::string>& idle_elasticdl_flags() {
  static const std::vector<std::string> names = split(
      "--aux_params --callbacks --checkpoint_dir_for_init --cluster_spec --cluster_spec_json "
      "--custom_data_reader --custom_training_loop --data_reader_params --dataset_fn "
      "--docker_base_url --docker_tlscert --docker_tlskey --eval_metrics_fn "
      "--evaluation_start_delay_secs --evaluation_throttle_secs --extra_pypi_index --feed "
      "--force_use_kube_config_file --get_model_steps "
      "--job_command --log_file_path --log_level --log_loss_steps --loss --master_pod_priority "
      "--master_resource_limit --master_resource_request --namespace --need_elasticdl_job_service "
      "--need_pod_manager --need_task_manager --need_tf_config --num_minibatches_per_task "
      "--optimizer --output --populate_env_names --ps_pod_priority --ps_resource_limit "
      "--relaunch_timeout_worker --restart_policy --sync_version_tolerance --task_fault_tolerance "
      "--tensorboard_log_dir --use_go_ps --worker_pod_priority "
      "--worker_resource_limit",
      ' ');
  return names;
}

ElasticJob translate_elasticdl(std::map<std::string, std::string> given,
                               const fs::path& directory) {
  return ElasticTranslator(std::move(given), directory).translate();
}

}  // namespace sgang::import
