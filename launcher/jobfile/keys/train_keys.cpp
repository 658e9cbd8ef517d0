#include "launcher/jobfile/keys/train_keys.h"

#include <bit>

#include "base/file.h"
#include "base/text.h"

namespace sgang::spec {
namespace {

constexpr uint64_t most_width = 1 << 20;

double real_in(const Field& field, bool (*valid)(double), std::string_view wanted) {
  const double value = field.real();
  if (!valid(value)) field.expected(wanted);
  return value;
}
double positive(const Field& field) {
  return real_in(field, [](double v) { return v >= 1e-30 && v <= 1e30; }, "a number above 0");
}
double not_negative(const Field& field) {
  return real_in(field, [](double v) { return v >= 0 && v <= 1e30; }, "a number from 0 up");
}
double fraction(const Field& field) {
  return real_in(field, [](double v) { return v >= 0 && v < 1; }, "at least 0 and below 1");
}
double share(const Field& field) {
  return real_in(field, [](double v) { return v > 0 && v <= 1; }, "above 0 and at most 1");
}

double scale_in(const Field& field) {
  if (may_mark_thousands(field.text())) field.expected("a scale such as 1024");
  return positive(field);
}

void read_model(const Field& field, Target t) {
  const std::string text = field.text();
  if (names_a_library(text) || text.ends_with('}')) {
    t.train().model = {engine::ModelKind::library, field.file_path(t.job.directory)};
  } else if (text.find_first_of("./") == std::string::npos) {
    t.train().model = {field.choice<engine::ModelKind>()};
  } else {
    field.expected(join(enum_names<engine::ModelKind>(), ", ") +
                   " or the path of a .so from `sgang zoo build`");
  }
}

void read_model_options(const Field& field, Target t) {
  for (const Field& entry : field.entries()) {
    if (!entry.is(yaml::Node::Kind::null)) t.train().options[entry.node().key] = entry.text();
  }
}

void read_ignored(const Field& field, Target t) {
  std::vector<std::string>& columns = t.train().ignore.emplace();
  for (const Field& item : field.items()) columns.push_back(item.text());
}

// [64,128] is two layers, but [1,536] and [16,384] are more likely one.
void refuse_cut_width(const Field& first, const Field& second) {
  const yaml::Node& left = first.node();
  const yaml::Node& right = second.node();
  const bool touch =
      left.location.line == right.location.line &&
      std::cmp_equal(right.location.column - left.location.column, left.text.size() + 1);
  if (!touch || right.text.size() != 3) return;
  const std::string joined = left.text + right.text;
  if (left.text.size() > 1 && !std::has_single_bit(to_number<uint64_t>(joined).value_or(0))) return;
  left.location.refuse("{},{} in train.hidden may be one width or two; write {} or {}, {}",
                       left.text, right.text, joined, left.text, right.text);
}

void read_hidden(const Field& field, Target t) {
  t.train().hidden.clear();
  const std::vector<Field> items = field.items();
  for (size_t i = 0; i < items.size(); ++i) {
    t.train().hidden.push_back(items[i].whole(1, most_width));
    if (i > 0) refuse_cut_width(items[i - 1], items[i]);
  }
}

engine::BertConfig& bert(Target t) { return t.train().bert; }
engine::ScheduleConfig& schedule(Target t) { return t.train().schedule; }
engine::LossScaleConfig& scale(Target t) { return t.train().loss_scale; }
engine::ServersConfig& servers(Target t) { return t.train().ps; }

bool is_bert(Target t) { return t.train().model.kind == engine::ModelKind::bert; }
bool is_new_bert(Target t) { return is_bert(t) && bert(t).pretrained.empty(); }
bool is_adam(Target t) { return t.optimizer().type != engine::OptimizerType::sgd; }
bool warms_up(Target t) { return schedule(t).warmup != 0; }
bool is_fp16(Target t) { return t.train().precision == engine::Precision::fp16; }
bool is_dynamic(Target t) { return is_fp16(t) && scale(t).dynamic; }

Json unless_zero(auto value) { return when(value != 0, value); }

}  // namespace

bool names_a_library(const std::string& path) {
  const std::string name = fs::path(path).filename();
  return name.ends_with(".so") || name.find(".so.") != std::string::npos;
}

void read_short_loss_scale(const Field& field, engine::LossScaleConfig& scale) {
  if (lower(field.text()) == "dynamic") return;
  scale.dynamic = false;
  scale.initial = scale_in(field);
}

// clang-format off
std::vector<Key> train_keys() {
  using F = const Field&;
  return {
    {"train.model", "`mlp`, `cnn`, `bert`, or the path of your own model, a `.so`.",
     read_model, [](Target t) { return Json(t.train().model.text()); }},
    {"train.options", "For your own model: a map of text, which is handed to it.",
     read_model_options,
     [](Target t) { return when(!t.train().options.empty(), t.train().options); }},
    {"train.hidden", "The widths of the `mlp`'s hidden layers: a number or a list.",
     read_hidden, [](Target t) { return when(t.train().model.kind == engine::ModelKind::mlp, t.train().hidden); }},

    {"train.bert.pretrained", "A Hugging Face folder to start from. It decides the sizes and the tokenizer.",
     [](F f, Target t) { bert(t).pretrained = f.file_path(t.job.directory); },
     [](Target t) { return given_text(bert(t).pretrained); }},
    {"train.bert.layers", "Transformer layers.",
     [](F f, Target t) { bert(t).layers = f.whole(1, 1024); },
     [](Target t) { return when(is_new_bert(t), bert(t).layers); }},
    {"train.bert.heads", "Attention heads. They must divide the hidden size.",
     [](F f, Target t) { bert(t).heads = f.whole(1, 1024); },
     [](Target t) { return when(is_new_bert(t), bert(t).heads); }},
    {"train.bert.hidden", "The hidden size.",
     [](F f, Target t) { bert(t).hidden = f.whole(1, most_width); },
     [](Target t) { return when(is_new_bert(t), bert(t).hidden); }},
    {"train.bert.feed_forward", "The width inside each layer's feed-forward part.",
     [](F f, Target t) { bert(t).feed_forward = f.whole(1, most_width); },
     [](Target t) { return when(is_new_bert(t), bert(t).feed_forward); }},
    {"train.bert.sequence", "Tokens in a sample, with [CLS] and [SEP].",
     [](F f, Target t) { bert(t).sequence = f.whole(3, 1 << 16); },
     [](Target t) { return when(is_bert(t), bert(t).sequence); }},
    {"train.bert.dropout", "The share of activations that is dropped. With `pretrained`, that model's by default.",
     [](F f, Target t) { bert(t).dropout = fraction(f); },
     [](Target t) { return when(is_bert(t) && !bert(t).pretrained_dropout, bert(t).dropout); }},
    {"train.bert.mask", "The share of tokens to predict.",
     [](F f, Target t) { bert(t).mask = share(f); },
     [](Target t) { return when(is_bert(t), bert(t).mask); }},
    {"train.bert.vocabulary", "A WordPiece `vocab.txt`. By default one is built from the text.",
     [](F f, Target t) { bert(t).vocabulary = f.file_path(t.job.directory); },
     [](Target t) { return given_text(bert(t).vocabulary); }},
    {"train.bert.vocabulary_size", "The most tokens in a vocabulary that is built.",
     [](F f, Target t) { bert(t).vocabulary_size = f.whole(6, 1'000'000); },
     [](Target t) { return when(is_new_bert(t) && bert(t).vocabulary.empty(), bert(t).vocabulary_size); }},
    {"train.bert.lowercase", "Fold case and strip accents, as the uncased models do.",
     [](F f, Target t) { bert(t).lowercase = f.boolean(); },
     [](Target t) { return when(is_new_bert(t), bert(t).lowercase); }},

    {"train.classes", "How many classes. Labels run from 0.",
     [](F f, Target t) { t.train().classes = f.whole(2, 1'000'000); },
     [](Target t) { return when(!is_bert(t), t.train().classes); }},
    {"train.data", "A file or a directory: IDX, `.npy`, CSV, or text for `bert`. Required.",
     [](F f, Target t) { t.train().data = f.file_path(t.job.directory); },
     [](Target t) { return given_text(t.train().data); }},
    {"train.test_data", "What to evaluate on. By default, the test files that `data` holds.",
     [](F f, Target t) { t.train().test_data = f.file_path(t.job.directory); },
     [](Target t) { return given_text(t.train().test_data); }},
    {"train.label", "The column of a CSV file that holds the labels.",
     [](F f, Target t) { t.train().label = f.text(); },
     [](Target t) { return given_text(t.train().label); }},
    {"train.ignore", "The columns of a CSV file that are no inputs, by name or number. All others then are; `[]` leaves none out.",
     read_ignored,
     [](Target t) { const auto& columns = t.train().ignore; return columns ? Json(*columns) : Json(); }},
    {"train.literal", "Take a CSV file's columns, rows and classes as they stand, however much they look like mistakes.",
     [](F f, Target t) { t.train().literal = f.boolean(); },
     [](Target t) { return when(t.train().literal, true); }},
    {"train.epochs", "Passes over the data.",
     [](F f, Target t) { t.train().epochs = f.whole(1, 1'000'000); },
     [](Target t) { return when(t.train().steps == 0, t.train().epochs); }},
    {"train.steps", "The step to stop at, in place of `epochs`.",
     [](F f, Target t) { t.train().steps = f.whole(1, most_steps); },
     [](Target t) { return unless_zero(t.train().steps); }},
    {"train.batch", "Samples in a step, over all ranks together. For `bert`, 8 by default.",
     [](F f, Target t) { t.train().batch = f.whole(1, most_samples); },
     [](Target t) { return Json(t.train().batch); }},
    {"train.micro_batch", "The most samples in one pass of the model. A rank with more adds up several passes.",
     [](F f, Target t) { t.train().micro_batch = f.whole(1, most_samples); },
     [](Target t) { return unless_zero(t.train().micro_batch); }},

    {"train.optimizer.type", "`adam`, `adamw` or `sgd`. `optimizer: sgd` is short for this.",
     [](F f, Target t) { t.optimizer().type = f.choice<engine::OptimizerType>(); },
     [](Target t) { return Json(t.optimizer().type); }},
    {"train.optimizer.lr", "The learning rate. For `bert`, 0.0001 by default.",
     [](F f, Target t) { t.optimizer().lr = positive(f); },
     [](Target t) { return Json(t.optimizer().lr); }},
    {"train.optimizer.momentum", "For `sgd`, which has none unless it is given.",
     [](F f, Target t) { t.optimizer().momentum = fraction(f); },
     [](Target t) { return when(!is_adam(t), t.optimizer().momentum); }},
    {"train.optimizer.beta1", "For `adam` and `adamw`: the decay of the mean.",
     [](F f, Target t) { t.optimizer().beta1 = fraction(f); },
     [](Target t) { return when(is_adam(t), t.optimizer().beta1); }},
    {"train.optimizer.beta2", "For `adam` and `adamw`: the decay of the square.",
     [](F f, Target t) { t.optimizer().beta2 = fraction(f); },
     [](Target t) { return when(is_adam(t), t.optimizer().beta2); }},
    {"train.optimizer.eps", "For `adam` and `adamw`: added to the denominator.",
     [](F f, Target t) { t.optimizer().eps = positive(f); },
     [](Target t) { return when(is_adam(t), t.optimizer().eps); }},
    {"train.optimizer.weight_decay",
     "This times the weight is added to its gradient. `adamw` shrinks the weight itself by this times the rate, and its default is 0.01.",
     [](F f, Target t) { t.optimizer().weight_decay = fraction(f); },
     [](Target t) { return Json(t.optimizer().weight_decay); }},

    {"train.schedule.type", "How the rate falls after the warm-up: `constant`, `linear` or `cosine`. `schedule: cosine` is short for this.",
     [](F f, Target t) { schedule(t).type = f.choice<engine::ScheduleType>(); },
     [](Target t) { return Json(schedule(t).type); }},
    {"train.schedule.warmup", "Updates over which the rate rises to `optimizer.lr`.",
     [](F f, Target t) { schedule(t).warmup = f.whole(0, most_steps); },
     [](Target t) { return Json(schedule(t).warmup); }},
    {"train.schedule.warmup_shape", "`linear` or `log`.",
     [](F f, Target t) { schedule(t).warmup_shape = f.choice<engine::WarmupShape>(); },
     [](Target t) { return when(warms_up(t), schedule(t).warmup_shape); }},
    {"train.schedule.warmup_from", "The rate of the first update.",
     [](F f, Target t) { schedule(t).warmup_from = not_negative(f); },
     [](Target t) { return when(warms_up(t), schedule(t).warmup_from); }},
    {"train.schedule.final_lr", "The rate that it falls to.",
     [](F f, Target t) { schedule(t).final_lr = not_negative(f); },
     [](Target t) { return when(schedule(t).type != engine::ScheduleType::constant, schedule(t).final_lr); }},
    {"train.schedule.steps", "Where the fall ends. By default at the job's last step, so that a longer job falls more slowly.",
     [](F f, Target t) { schedule(t).steps = f.whole(1, most_steps); },
     [](Target t) { return unless_zero(schedule(t).steps); }},
    {"train.schedule.lag", "Count updates as DeepSpeed's schedulers do, which run one update behind.",
     [](F f, Target t) { schedule(t).lag = f.boolean(); },
     [](Target t) { return when(schedule(t).lag, true); }},

    {"train.clip", "The largest norm of the whole gradient. By default, or at 0, there is no limit.",
     [](F f, Target t) { t.train().clip = not_negative(f); },
     [](Target t) { return unless_zero(t.train().clip); }},
    {"train.precision", "`fp32`, `bf16` or `fp16`. The optimizer keeps the weights in fp32.",
     [](F f, Target t) { t.train().precision = f.choice<engine::Precision>(); },
     [](Target t) { return Json(t.train().precision); }},
    {"train.loss_scale.dynamic", "For `fp16`: whether the scale adapts. `loss_scale: 1024` is short for a fixed one.",
     [](F f, Target t) { scale(t).dynamic = f.boolean(); },
     [](Target t) { return when(is_fp16(t), scale(t).dynamic); }},
    {"train.loss_scale.initial", "The scale to start with.",
     [](F f, Target t) { scale(t).initial = scale_in(f); },
     [](Target t) { return when(is_fp16(t), scale(t).initial); }},
    {"train.loss_scale.window", "Steps without an overflow, after which it doubles.",
     [](F f, Target t) { scale(t).window = f.whole(1, most_steps); },
     [](Target t) { return when(is_dynamic(t), scale(t).window); }},
    {"train.loss_scale.hysteresis", "Overflows that it takes to halve it.",
     [](F f, Target t) { scale(t).hysteresis = f.whole(1, 1'000'000); },
     [](Target t) { return when(is_dynamic(t), scale(t).hysteresis); }},
    {"train.loss_scale.least", "It goes no lower.",
     [](F f, Target t) { scale(t).least = positive(f); },
     [](Target t) { return when(is_dynamic(t), scale(t).least); }},

    {"train.strategy", "`allreduce`; `ps`, for parameter servers; or `zero1`, `zero2` or `zero3`, which shard the optimizer, the gradients too, and the weights too.",
     [](F f, Target t) { t.train().strategy = f.choice<engine::StrategyKind>(); },
     [](Target t) { return Json(t.train().strategy); }},
    {"train.offload", "For ZeRO: keep the optimizer in the host's memory. Without GPUs it changes nothing.",
     [](F f, Target t) { t.train().offload = f.boolean(); },
     [](Target t) { return when(is_zero(t.train().strategy), t.train().offload); }},
    {"train.ps.async", "The servers apply each gradient as it comes, and each is a whole batch.",
     [](F f, Target t) { servers(t).async = f.boolean(); },
     [](Target t) { return when(t.train().strategy == engine::StrategyKind::ps, servers(t).async); }},
    {"train.ps.grads_to_wait", "Without `async`: the parts that a batch is cut into. By default, one for each worker.",
     [](F f, Target t) { servers(t).grads_to_wait = f.whole(1, most_samples); },
     [](Target t) { return unless_zero(servers(t).grads_to_wait); }},
    {"train.ps.staleness", "With `async`: the most versions that a gradient may be behind.",
     [](F f, Target t) { servers(t).staleness = f.whole(0, most_steps); },
     [](Target t) { return when(servers(t).async, servers(t).staleness); }},
    {"train.ps.scale_lr", "With `async`: divide the learning rate by the gradient's staleness.",
     [](F f, Target t) { servers(t).scale_lr = f.boolean(); },
     [](Target t) { return when(servers(t).async, servers(t).scale_lr); }},
    {"train.compression", "For `allreduce`: `fp16` or `bf16` halves the bytes of the gradients that travel; or `none`.",
     [](F f, Target t) { t.train().compression = f.choice<engine::Compression>(); },
     [](Target t) { return when(t.train().compression != engine::Compression::none, t.train().compression); }},

    {"train.deepspeed_config", "A DeepSpeed JSON file, which gives some of these keys. See [DeepSpeed's settings](deepspeed.md).",
     [](F f, Target t) { f.file_path(t.job.directory); /* merged once the roles are known */ },
     [](Target) { return Json(); }},
    {"train.seed", "Decides the initial weights and the order of the samples.",
     [](F f, Target t) { t.train().seed = f.whole(0, UINT64_MAX); },
     [](Target t) { return Json(t.train().seed); }},
    {"train.reproducible", "The same weights, bit for bit, on any number of ranks.",
     [](F f, Target t) { t.train().reproducible = f.boolean(); },
     [](Target t) { return Json(t.train().reproducible); }},
    {"train.shards", "With `reproducible`: the parts of a batch, and so the most workers. 8 by default.",
     [](F f, Target t) { t.train().shards = f.whole(1, 4096); },
     [](Target t) { return when(t.train().reproducible, t.train().shards); }},
    {"train.evaluate_every", "Steps between evaluations. By default, each epoch. Always at the end.",
     [](F f, Target t) { t.train().evaluate_every = f.whole(1, most_steps); },
     [](Target t) { return unless_zero(t.train().evaluate_every); }},
  };
}
// clang-format on

}  // namespace sgang::spec
