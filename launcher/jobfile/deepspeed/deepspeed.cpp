#include "launcher/jobfile/deepspeed/deepspeed.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "base/text.h"
#include "launcher/jobfile/checks/train_checks.h"
#include "launcher/jobfile/deepspeed/deepspeed_file.h"
#include "launcher/jobfile/deepspeed/deepspeed_keys.h"
#include "launcher/jobfile/keys/train_keys.h"

namespace sgang::spec {
namespace {

using engine::OptimizerType;
using engine::Precision;
using engine::ScheduleType;
using engine::StrategyKind;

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
    clipping();
    precision();
    zero();
    communication();
    // DeepSpeed leaves this key to the program, which here is the engine.
    if (const auto seed = config_.value("seed")) set("seed", seed->whole(0, UINT64_MAX), *seed);
    config_.check_the_rest(file_);
  }

 private:
  bool given(const std::string& key) const { return train_entry(file_, key) != nullptr; }

  // Whether --set or another option gives the key, so that it wins over the file.
  bool fixed(const std::string& key) const {
    const yaml::Node* const node = train_entry(file_, key);
    return node != nullptr && node->location.line == 0;
  }

  // Warns that a key is ignored. Only for keys that do not change the result.
  void not_used(const Field& field, std::string_view cause) {
    file_.warn(field.node().key_location,
               fmt::format("{} is not used: {}", quote(field.path()), cause));
  }

  static bool says(const yaml::Node& node, const std::string& text) {
    const Field field(node, "");
    if (field.looks_boolean()) return text == (field.boolean() ? "true" : "false");
    return lower(trim(node.text)) == text ||
           (parse_real(text) && parse_real(node.text) == parse_real(text));
  }

  // A later refusal of the key then names the place of `from`.
  void set(const std::string& key, const auto& value, const Field& from) {
    const std::string text = fmt::format("{}", value);
    const yaml::Node* const old = train_entry(file_, key);
    if (fixed(key) || (old != nullptr && says(*old, text))) return;
    if (old != nullptr && old->location.source != from.node().location.source) {
      old->key_location.refuse("train.{} is {}, but {} at {} makes it {}; remove one of them", key,
                               old->text, from.path(), from.node().key_location.text(), text);
    }
    yaml::Node* node = &file_.root;
    for (const std::string& name : split("train." + key, '.')) {
      node = &entry(*node, name, from.node().location);
    }
    node->kind = yaml::Node::Kind::scalar;
    node->text = text;
    node->location = node->key_location = from.node().location;
  }

  // Sets the key, and `held` with it unless an option has decided that.
  template <typename Value>
  void choose(const std::string& key, Value& held, const std::type_identity_t<Value>& value,
              const Field& from) {
    set(key, value, from);
    if (!fixed(key)) held = value;
  }

  void copy(const std::optional<Field>& field, const std::string& ours) {
    if (field) set(ours, field->real(), *field);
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
      if ((!micro && !job_decides) || fixed("micro_batch")) each = train_.micro_batch;
      size = job_decides || each == 0 ? train_.batch : each * parts;
    }
    choose("batch", train_.batch, size, source);
    if (each == 0 && passes) each = divide_up(train_.batch, parts);
    if (each == 0) return;
    const Field& cut = micro ? *micro : passes.value();
    if (train_.reproducible) return not_used(cut, "train.shards cuts a reproducible batch");
    set("micro_batch", each, cut);
  }

  // Each kind asks only for its own parameters, so that the others are refused, as by DeepSpeed.
  void optimizer() {
    const auto section = config_.value("optimizer");
    if (!section) return;
    const auto type = config_.value("optimizer.type");
    const Field& source = type ? *type : *section;
    engine::OptimizerConfig& own = train_.optimizer;
    const OptimizerType name = type ? type->choice<OptimizerType>() : own.type;
    // An option may choose another kind than the one that these parameters are for.
    const bool applies = !fixed("optimizer.type") ||
                         (own.type == OptimizerType::sgd) == (name == OptimizerType::sgd);

    const auto decay = config_.value("optimizer.params.weight_decay");
    if (decay) choose("optimizer.weight_decay", own.weight_decay, decay->real(), *decay);
    if (name == OptimizerType::sgd) {
      set("optimizer.type", name, source);
      const auto momentum = config_.value("optimizer.params.momentum");
      if (applies) copy(momentum, "optimizer.momentum");
      return;
    }

    // It chooses between two implementations, whose defaults differ in one value.
    const auto torch = config_.value("optimizer.params.torch_adam");
    const auto mode = config_.value("optimizer.params.adam_w_mode");
    const bool decoupled =
        name == OptimizerType::adamw || (mode ? mode->boolean() : type.has_value());
    if (applies && unsaid("optimizer.params.weight_decay", "optimizer.weight_decay")) {
      own.weight_decay = decoupled && torch && torch->boolean() ? 0.01 : 0;
      set("optimizer.weight_decay", own.weight_decay, source);
    }
    // Without decay the two are the same.
    if (own.weight_decay != 0) {
      set("optimizer.type", decoupled ? OptimizerType::adamw : OptimizerType::adam, source);
    } else if (!given("optimizer.type") || own.type == OptimizerType::sgd ||
               !given("optimizer.weight_decay")) {
      set("optimizer.type", name, source);
    }
    const auto eps = config_.value("optimizer.params.eps");
    const auto betas = config_.value("optimizer.params.betas");
    if (!applies) return;
    copy(eps, "optimizer.eps");
    if (!betas) return;
    const std::vector<Field> pair = betas->items();
    if (pair.size() != 2) betas->expected("two numbers, such as [0.9, 0.999]");
    for (size_t i = 0; i < 2; ++i) {
      if (DeepSpeedFile::is_auto(pair[i])) continue;
      set(fmt::format("optimizer.beta{}", i + 1), pair[i].real(), *betas);
    }
  }

  void scheduler() {
    const auto section = config_.value("scheduler");
    const auto type = config_.value("scheduler.type");
    if (section && !section->node().children.empty() && !config_.find("scheduler.type")) {
      section->node().key_location.refuse("scheduler needs a type");
    }
    const std::string name =
        type ? type->choice({"warmuplr", "warmupdecaylr", "warmupcosinelr"}) : "";
    const bool cosine = name == "warmupcosinelr";
    const bool decays = name == "warmupdecaylr";
    peak_rate(cosine ? std::nullopt : type, decays);
    if (!type) return;
    const ScheduleType shape = cosine   ? ScheduleType::cosine
                               : decays ? ScheduleType::linear
                                        : ScheduleType::constant;
    choose("schedule.type", train_.schedule.type, shape, *type);

    const double lr = train_.optimizer.lr;
    const auto start = config_.value(cosine ? "scheduler.params.warmup_min_ratio"
                                            : "scheduler.params.warmup_min_lr");
    if (warm_up(*type) && start) {
      set("schedule.warmup_from", start->real() * (cosine ? lr : 1), *start);
    }
    if (!cosine && !decays) return;
    const std::string ratio = "scheduler.params.cos_min_ratio";
    const auto total = config_.value("scheduler.params.total_num_steps");
    const auto end = cosine ? config_.value(ratio) : start;
    if (train_.schedule.type == ScheduleType::constant) return;
    if (total) set("schedule.steps", total->whole(1, most_steps), *total);
    if (end) set("schedule.final_lr", end->real() * (cosine ? lr : 1), *end);
    if (cosine && unsaid(ratio, "schedule.final_lr")) set("schedule.final_lr", 1e-4 * lr, *type);
  }

  // WarmupLR and WarmupDecayLR have a rate of their own, which replaces the optimizer's.
  void peak_rate(const std::optional<Field>& scheduler, bool decays) {
    const std::string key = "scheduler.params.warmup_max_lr";
    const auto peak = scheduler ? config_.value(key) : std::nullopt;
    const auto lr = config_.value("optimizer.params.lr");
    double& held = train_.optimizer.lr;
    if (peak || (decays && !config_.find(key) && (lr || !given("optimizer.lr")))) {
      const double rate = peak ? peak->real() : 1e-3;
      if (lr && lr->real() != rate && !fixed("optimizer.lr")) {
        not_used(*lr, fmt::format("as in DeepSpeed, the scheduler's warmup_max_lr, {}{}, wins",
                                  peak ? "" : "by default ", rate));
      }
      choose("optimizer.lr", held, rate, peak ? *peak : scheduler.value());
    } else if (lr) {
      choose("optimizer.lr", held, lr->real(), *lr);
    } else if (const auto section = config_.value("optimizer");
               section && unsaid("optimizer.params.lr", "optimizer.lr")) {
      choose("optimizer.lr", held, 1e-3, *section);
    }
  }

  // False if there is none.
  bool warm_up(const Field& type) {
    const std::string length = "scheduler.params.warmup_num_steps";
    const std::string shape = "scheduler.params.warmup_type";
    const auto steps = config_.value(length);
    const auto named = config_.value(shape);
    uint64_t& warmup = train_.schedule.warmup;
    if (steps) {
      // DeepSpeed's shortest is 2.
      const uint64_t count = steps->whole(0, most_steps);
      choose("schedule.warmup", warmup, count == 1 ? 2 : count, *steps);
    } else if (unsaid(length, "schedule.warmup")) {
      choose("schedule.warmup", warmup, 1000, type);
    }
    if (warmup == 0) return false;
    set("schedule.lag", true, type);
    if (named) set("schedule.warmup_shape", named->choice<engine::WarmupShape>(), *named);
    if (warmup > 1 && unsaid(shape, "schedule.warmup_shape")) {
      set("schedule.warmup_shape", "log", type);
    }
    return true;
  }

  void clipping() {
    const std::string key = "gradient_clipping";
    const auto& entries = config_.root().children;
    if (const auto stated = std::ranges::find(entries, key, &yaml::Node::key);
        stated != entries.end() && stated->kind == yaml::Node::Kind::null) {
      Field(*stated, key).expected("a number, or 0 for no clipping");
    }
    copy(config_.value(key), "clip");
    if (unsaid(key, "clip")) set("clip", 1, Field(config_.root(), key));
  }

  void precision() {
    const auto fp16 = config_.value("fp16.enabled");
    const auto bf16 = config_.value(config_.find("bf16") ? "bf16.enabled" : "bfloat16.enabled");
    if (fp16 && bf16 && fp16->boolean() && bf16->boolean()) {
      bf16->node().location.refuse("fp16 and bf16 are both enabled; keep one");
    }
    Precision& held = train_.precision;
    if (fp16 && fp16->boolean()) choose("precision", held, Precision::fp16, *fp16);
    if (bf16 && bf16->boolean()) choose("precision", held, Precision::bf16, *bf16);
    if (fp16 && !fp16->boolean() && held == Precision::fp16)
      choose("precision", held, Precision::fp32, *fp16);
    if (bf16 && !bf16->boolean() && held == Precision::bf16)
      choose("precision", held, Precision::fp32, *bf16);
    loss_scale();
    // The engine sums in fp32, so this may name that, or else DeepSpeed's default.
    if (const auto sums = config_.value("data_types.grad_accum_dtype");
        sums && sums->choice<Precision>() != held) {
      require_neutral(*sums);
    }
  }

  // As in DeepSpeed, these mean nothing unless fp16 is on, and most only for a dynamic scale.
  void loss_scale() {
    const auto section = config_.value("fp16");
    const auto scale = config_.value("fp16.loss_scale");
    const auto power = config_.value("fp16.initial_scale_power");
    const auto window = config_.value("fp16.loss_scale_window");
    const auto hysteresis = config_.value("fp16.hysteresis");
    const auto least = config_.value("fp16.min_loss_scale");
    if (!section || train_.precision != Precision::fp16) return;
    bool& dynamic = train_.loss_scale.dynamic;
    if (scale) choose("loss_scale.dynamic", dynamic, scale->real() == 0, *scale);
    if (scale && scale->real() != 0) set("loss_scale.initial", scale->text(), *scale);
    if (!dynamic) return;
    if (power) set("loss_scale.initial", std::ldexp(1.0, power->count(0, 99)), *power);
    if (window) set("loss_scale.window", window->whole(1, most_steps), *window);
    copy(least, "loss_scale.least");
    if (hysteresis) set("loss_scale.hysteresis", hysteresis->whole(1, 1'000'000), *hysteresis);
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
      if (name == "nvme") not_used(*device, "the optimizer goes to the host's memory instead");
      offload(name != "none", *device);
    }
    if (const auto device = config_.value("zero_optimization.offload_param.device");
        device && device->choice({"none", "cpu", "nvme"}) != "none") {
      not_used(*device, "the weights stay on the GPUs");
    }
  }

  bool sharded() const { return is_zero(train_.strategy); }

  void stage(int number, const Field& from) {
    if (number == 0 && !sharded()) return;
    constexpr std::array by_stage{StrategyKind::allreduce, StrategyKind::zero1, StrategyKind::zero2,
                                  StrategyKind::zero3};
    choose("strategy", train_.strategy, by_stage.at(number), from);
  }

  void offload(bool wanted, const Field& from) {
    if (sharded()) return set("offload", wanted, from);
    if (wanted) not_used(from, "it needs a ZeRO stage above 0");
  }

  void communication() {
    const auto field = config_.value("communication_data_type");
    if (!field || fixed("compression")) return;
    const Precision type = field->choice<Precision>();
    if (type == Precision::fp32) return set("compression", "none", *field);
    if (train_.strategy == StrategyKind::allreduce && !train_.reproducible) {
      return set("compression", type, *field);
    }
    // That is DeepSpeed's default, so the file means the same without the key.
    if (type == train_.precision) return;
    field->node().key_location.refuse(
        "communication_data_type rounds the gradients, which {}; remove it",
        train_.reproducible ? "a reproducible job cannot" : "only the strategy allreduce does");
  }

  JobFile& file_;
  DeepSpeedFile& config_;
  // The job's own values, and those of the file that later keys depend on.
  engine::TrainConfig train_;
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
