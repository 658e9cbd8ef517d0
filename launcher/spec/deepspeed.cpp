#include "launcher/spec/deepspeed.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "base/text.h"
#include "launcher/spec/deepspeed_file.h"
#include "launcher/spec/train_checks.h"
#include "launcher/spec/train_keys.h"

namespace sgang::spec {
namespace {

// Keys of the job are written as under `train`, and the file's own in full.
class Merger {
 public:
  Merger(JobFile& file, DeepSpeedFile& config)
      : file_(file), config_(config), train_(file.job.train.value()) {
    add_model_defaults(file, train_);
  }

  void merge() {
    for (yaml::Node& section : entry(file_.root, "train", {}).children) spell_out(section);
    batch();
    optimizer();
    scheduler();
    copy("gradient_clipping", "clip");
    precision();
    zero();
    communication();
    config_.warn_of_the_rest(file_);
  }

 private:
  bool given(const std::string& key) const { return train_entry(file_, key) != nullptr; }

  void not_honoured(const Field& field, std::string_view cause) {
    file_.warn(field.node().key_location,
               fmt::format("{} is not honoured: {}", quote(field.path()), cause));
  }

  // Only the job's own keys, and not those that an earlier key of the file has put there.
  void warn_if_overridden(const std::string& key, const Field& by) {
    const yaml::Node* const old = train_entry(file_, key);
    if (old == nullptr || old->location.source == by.node().location.source) return;
    file_.warn(old->key_location, fmt::format("train.{} gives way to {} at {}", key, by.path(),
                                              by.node().key_location.text()));
  }

  // A later refusal of the key then names the place of `from`.
  void set(const std::string& key, const auto& value, const Field& from) {
    const std::string text = fmt::format("{}", value);
    const yaml::Node* const old = train_entry(file_, key);
    if (old != nullptr && (lower(old->text) == text ||
                           (parse_real(text) && parse_real(old->text) == parse_real(text)))) {
      return;
    }
    warn_if_overridden(key, from);
    yaml::Node* node = &file_.root;
    for (const std::string& name : split("train." + key, '.')) {
      node = &entry(*node, name, from.node().location);
    }
    node->kind = yaml::Node::Kind::scalar;
    node->text = text;
    node->location = node->key_location = from.node().location;
  }

  void drop(std::string_view keys, const Field& by) {
    for (const std::string& key : split(keys, ' ')) {
      if (!given(key)) continue;
      warn_if_overridden(key, by);
      yaml::Node* node = &file_.root;
      for (const std::string& name : split("train." + key, '.')) node = &entry(*node, name, {});
      node->kind = yaml::Node::Kind::null;
    }
  }

  std::optional<double> copy(const std::string& theirs, const std::string& ours) {
    const auto field = config_.value(theirs);
    if (!field) return std::nullopt;
    set(ours, field->real(), *field);
    return field->real();
  }

  // Whether DeepSpeed's own default is due: neither file has the key.
  bool unsaid(const std::string& theirs, const std::string& ours) {
    return !config_.find(theirs) && !given(ours);
  }

  void batch() {
    const auto whole = config_.value("train_batch_size");
    const auto micro = config_.value("train_micro_batch_size_per_gpu");
    const auto passes = config_.value("gradient_accumulation_steps");
    if (!whole && !micro && !passes) return;
    const auto count = [](const auto& field) { return field ? field->whole(1, most_samples) : 0; };
    const Field& source = whole ? *whole : micro ? *micro : passes.value();
    const auto role = std::ranges::find_if(
        file_.job.roles, [](const Role& one) { return one.name != engine::server_role; });
    const uint64_t workers = role == file_.job.roles.end() ? 1 : role->max_replicas;
    const uint64_t parts = workers * std::max<uint64_t>(count(passes), 1);
    uint64_t size = count(whole);
    uint64_t each = count(micro);

    if (whole && (micro || passes)) {
      const uint64_t unit = parts * std::max<uint64_t>(each, 1);
      if (micro && passes ? size != unit : size % unit != 0) {
        const auto shown = [&](const auto& field) {
          return field ? std::to_string(count(field)) : "N";
        };
        whole->node().location.refuse(
            "train_batch_size must be the micro batch x the accumulation steps x the workers, and "
            "{} is not {} x {} x {}",
            size, shown(micro), shown(passes), workers);
      }
    } else if (!whole) {
      const bool job_decides = given("batch") && !(micro && passes);
      if (!micro && !job_decides) each = train_.micro_batch;
      size = job_decides || each == 0 ? train_.batch : each * parts;
    }
    if (each == 0 && passes) each = divide_up(size, parts);
    set("batch", size, source);
    if (each == 0) return;
    const Field& cut = micro ? *micro : passes.value();
    if (train_.reproducible) return not_honoured(cut, "train.shards cuts a reproducible batch");
    set("micro_batch", each, cut);
  }

  void optimizer() {
    const auto section = config_.value("optimizer");
    if (!section) return;
    const auto type = config_.value("optimizer.type");
    const std::string name = type ? type->choice({"adam", "adamw", "sgd"}) : train_.optimizer.type;
    const Field& source = type ? *type : *section;
    engine::OptimizerConfig& own = train_.optimizer;

    own.lr = copy("optimizer.params.lr", "optimizer.lr").value_or(own.lr);
    if (unsaid("optimizer.params.lr", "optimizer.lr")) set("optimizer.lr", own.lr = 1e-3, source);
    const auto decay = copy("optimizer.params.weight_decay", "optimizer.weight_decay");
    if (name == "sgd") {
      set("optimizer.type", name, source);
      drop("optimizer.beta1 optimizer.beta2 optimizer.eps", source);
      copy("optimizer.params.momentum", "optimizer.momentum");
      return;
    }

    // It chooses between two implementations, whose defaults differ in one value.
    const auto torch = config_.value("optimizer.params.torch_adam");
    const auto mode = config_.value("optimizer.params.adam_w_mode");
    const bool decoupled = name == "adamw" || (mode ? mode->boolean() : type.has_value());
    double weight_decay = decay.value_or(own.weight_decay);
    if (unsaid("optimizer.params.weight_decay", "optimizer.weight_decay")) {
      weight_decay = decoupled && torch && torch->boolean() ? 0.01 : 0;
      set("optimizer.weight_decay", weight_decay, source);
    }
    // Without decay the two are the same.
    const bool adamw = name == "adamw" || (decoupled && weight_decay != 0);
    set("optimizer.type", adamw ? "adamw" : "adam", source);
    drop("optimizer.momentum", source);
    copy("optimizer.params.eps", "optimizer.eps");
    if (const auto betas = config_.value("optimizer.params.betas")) {
      const std::vector<Field> pair = betas->items();
      if (pair.size() != 2) betas->expected("two numbers, such as [0.9, 0.999]");
      for (size_t i = 0; i < 2; ++i) {
        if (DeepSpeedFile::is_auto(pair[i])) continue;
        set(fmt::format("optimizer.beta{}", i + 1), pair[i].real(), *betas);
      }
    }
  }

  void scheduler() {
    if (!config_.value("scheduler")) return;
    const auto type = config_.value("scheduler.type");
    if (!type) return;
    const std::string name = type->choice({"warmuplr", "warmupdecaylr", "warmupcosinelr"});
    const bool cosine = name == "warmupcosinelr";
    const bool decays = name == "warmupdecaylr";
    set("schedule.type", cosine ? "cosine" : decays ? "linear" : "constant", *type);
    if (cosine || decays) {
      copy("scheduler.params.total_num_steps", "schedule.steps");
    } else {
      drop("schedule.final_lr schedule.steps", *type);
    }
    if (!cosine) peak_rate(*type, decays);

    const double lr = train_.optimizer.lr;
    const auto start = config_.value(cosine ? "scheduler.params.warmup_min_ratio"
                                            : "scheduler.params.warmup_min_lr");
    if (warm_up(*type) && start) {
      set("schedule.warmup_from", start->real() * (cosine ? lr : 1), *start);
    }
    if (decays && start) set("schedule.final_lr", start->real(), *start);
    if (!cosine) return;
    const std::string ratio = "scheduler.params.cos_min_ratio";
    if (const auto end = config_.value(ratio)) set("schedule.final_lr", end->real() * lr, *end);
    if (unsaid(ratio, "schedule.final_lr")) set("schedule.final_lr", 1e-4 * lr, *type);
  }

  // WarmupLR and WarmupDecayLR have a rate of their own, which replaces the optimizer's.
  void peak_rate(const Field& type, bool decays) {
    const std::string key = "scheduler.params.warmup_max_lr";
    const auto peak = config_.value(key);
    const auto lr = config_.value("optimizer.params.lr");
    const bool by_default = decays && !config_.find(key) && (lr || !has_own_rate_);
    if (!peak && !by_default) return;
    const double rate = peak ? peak->real() : 1e-3;
    if (lr && lr->real() != rate) {
      not_honoured(*lr, fmt::format("as in DeepSpeed, the scheduler's warmup_max_lr, {}{}, wins",
                                    peak ? "" : "by default ", rate));
    }
    set("optimizer.lr", rate, peak ? *peak : type);
  }

  // False if there is none.
  bool warm_up(const Field& type) {
    const std::string length = "scheduler.params.warmup_num_steps";
    const std::string shape = "scheduler.params.warmup_type";
    const auto steps = config_.value(length);
    const auto named = config_.value(shape);
    uint64_t warmup = steps ? steps->whole(0, most_steps) : train_.schedule.warmup;
    if (unsaid(length, "schedule.warmup")) warmup = 1000;
    // DeepSpeed's shortest is 2.
    set("schedule.warmup", warmup == 1 ? 2 : warmup, steps ? *steps : type);
    if (warmup == 0) {
      drop("schedule.warmup_shape schedule.warmup_from", steps ? *steps : type);
      return false;
    }
    if (named) set("schedule.warmup_shape", named->choice({"linear", "log"}), *named);
    if (unsaid(shape, "schedule.warmup_shape")) set("schedule.warmup_shape", "log", type);
    return true;
  }

  void precision() {
    const auto fp16 = config_.value("fp16.enabled");
    const auto bf16 = config_.value(config_.find("bf16") ? "bf16.enabled" : "bfloat16.enabled");
    if (fp16 && bf16 && fp16->boolean() && bf16->boolean()) {
      bf16->node().location.refuse("fp16 and bf16 are both enabled; keep one");
    }
    const auto choose = [&](const std::string& name, const Field& from) {
      set("precision", train_.precision = name, from);
      if (name != "fp16") drop("loss_scale", from);
    };
    if (fp16 && fp16->boolean()) choose("fp16", *fp16);
    if (bf16 && bf16->boolean()) choose("bf16", *bf16);
    if (fp16 && !fp16->boolean() && train_.precision == "fp16") choose("fp32", *fp16);
    if (bf16 && !bf16->boolean() && train_.precision == "bf16") choose("fp32", *bf16);
    loss_scale();
  }

  // As in DeepSpeed, these mean nothing unless fp16 is on, and most only for a dynamic scale.
  void loss_scale() {
    const auto section = config_.value("fp16");
    const auto fixed = config_.value("fp16.loss_scale");
    const auto power = config_.value("fp16.initial_scale_power");
    const auto window = config_.value("fp16.loss_scale_window");
    const auto hysteresis = config_.value("fp16.hysteresis");
    const auto least = config_.value("fp16.min_loss_scale");
    if (!section || train_.precision != "fp16") return;
    const bool dynamic = fixed ? fixed->real() == 0 : train_.loss_scale.dynamic;
    if (fixed) set("loss_scale.dynamic", dynamic, *fixed);
    if (fixed && !dynamic) {
      set("loss_scale.initial", fixed->real(), *fixed);
      drop("loss_scale.window loss_scale.hysteresis loss_scale.least", *fixed);
    }
    if (!dynamic) return;
    if (power) set("loss_scale.initial", std::ldexp(1.0, power->count(0, 99)), *power);
    if (window) set("loss_scale.window", window->real(), *window);
    if (least) set("loss_scale.least", least->real(), *least);
    if (hysteresis) set("loss_scale.hysteresis", hysteresis->real(), *hysteresis);
    if (unsaid("fp16.hysteresis", "loss_scale.hysteresis")) {
      set("loss_scale.hysteresis", 2, *section);
    }
  }

  void zero() {
    const auto section = config_.value("zero_optimization");
    if (!section) return;
    // The oldest form.
    if (section->looks_boolean()) return stage(section->boolean() ? 1 : 0, *section);
    if (const auto given_stage = config_.value("zero_optimization.stage")) {
      stage(given_stage->count(0, 3), *given_stage);
    }
    if (const auto flag = config_.value("zero_optimization.cpu_offload")) {
      offload(flag->boolean(), *flag);
    }
    if (const auto device = config_.value("zero_optimization.offload_optimizer.device")) {
      const std::string name = device->choice({"none", "cpu", "nvme"});
      if (name == "nvme") not_honoured(*device, "the optimizer goes to the host's memory instead");
      offload(name != "none", *device);
    }
    if (const auto device = config_.value("zero_optimization.offload_param.device");
        device && device->choice({"none", "cpu", "nvme"}) != "none") {
      not_honoured(*device, "the weights stay on the GPUs");
    }
  }

  bool sharded() const { return train_.strategy.starts_with("zero"); }

  void stage(int number, const Field& from) {
    if (number == 0 && !sharded()) return;
    train_.strategy = number == 0 ? "allreduce" : fmt::format("zero{}", number);
    set("strategy", train_.strategy, from);
    if (number == 0 && train_.offload) drop("offload", from);
  }

  void offload(bool wanted, const Field& from) {
    if (sharded()) return set("offload", wanted, from);
    if (wanted) not_honoured(from, "it needs a ZeRO stage above 0");
  }

  void communication() {
    const auto field = config_.value("communication_data_type");
    if (!field) return;
    const std::string type = field->choice({"fp32", "fp16", "bf16"});
    if (type == "fp32") return set("compression", "none", *field);
    if (train_.strategy != "allreduce") return not_honoured(*field, "only allreduce compresses");
    if (train_.reproducible) return not_honoured(*field, "a reproducible job does not compress");
    set("compression", type, *field);
  }

  JobFile& file_;
  DeepSpeedFile& config_;
  // The job's own values, and those of the file that later keys depend on.
  engine::TrainConfig train_;
  bool has_own_rate_ = given("optimizer.lr");
};

}  // namespace

void merge_deepspeed_config(JobFile& file, const Environment& environment) {
  const Field field(*train_entry(file, "deepspeed_config"), "train.deepspeed_config");
  const yaml::Location where = field.node().location;
  std::string path = field.file_path(file.job.directory);
  try {
    path = fs::path(file.job.directory) / expand(path, environment);
  } catch (const InputError& error) {
    where.refuse("{} is read at submission: {}", field.path(), error.what());
  }
  DeepSpeedFile config(path, where);
  Merger(file, config).merge();
}

}  // namespace sgang::spec
