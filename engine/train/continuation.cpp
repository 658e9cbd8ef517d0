#include "engine/train/continuation.h"

#include <fcntl.h>

#include "base/memory.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/reader.h"

namespace sgang::engine {
namespace {

using checkpoint::Settings;

// Settings with this prefix are compared only where both sides have them, since the checkpoints of
// earlier releases have none.
constexpr std::string_view origin_prefix = "origin.";
constexpr const char* pretrained_key = "origin.pretrained";
constexpr const char* library_key = "origin.library";
constexpr const char* servers_key = "origin.servers";
constexpr const char* schedule_key = "origin.schedule";
constexpr const char* processor_key = "origin.processor";
constexpr const char* job_key = "origin.job";
constexpr const char* data_key = "train.data";

constexpr std::string_view checksum_mark = " with checksum ";
constexpr const char* start_again =
    "--fresh to move the old checkpoints aside and start again, or change checkpoint.dir";

std::string with_checksum(const std::string& path, const std::vector<fs::path>& files,
                          std::string seed) {
  std::string block(size_t{1} << 20, '\0');
  for (const fs::path& name : files) {
    const Fd file = open_file(name, O_RDONLY);
    while (const size_t got = read_fully(file.get(), block.data(), block.size(), name))
      seed += checkpoint::fingerprint({block.data(), got});
  }
  return fmt::format("{}{}{}", path, checksum_mark, checkpoint::fingerprint(seed).substr(0, 16));
}

// A file is known by its content, and may move.
std::string_view without_path(std::string_view value) {
  const size_t mark = value.rfind(checksum_mark);
  return mark == std::string_view::npos ? value : value.substr(mark);
}

// The two sides' values of one of the origins, if they differ.
std::optional<std::pair<std::string, std::string>> changed_origin(const Settings& stored,
                                                                  const Settings& wanted,
                                                                  const char* key) {
  const auto was = stored.find(key);
  const auto now = wanted.find(key);
  if (was == stored.end() || now == wanted.end()) return std::nullopt;
  if (without_path(was->second) == without_path(now->second)) return std::nullopt;
  return std::pair(was->second, now->second);
}

// The settings that the user must accept a change of, by their names in messages.
std::pair<Settings, Settings> comparable(const Config& config,
                                         const checkpoint::Manifest& manifest) {
  std::pair sides{manifest.settings, config.settings};
  auto& [stored, wanted] = sides;
  for (Settings* side : {&stored, &wanted})
    std::erase_if(*side, [](const auto& entry) { return entry.first.starts_with(origin_prefix); });
  if (!wanted.contains(data_key)) stored.erase(data_key);
  const auto add = [&](const char* key, const char* name) {
    if (const auto change = changed_origin(manifest.settings, config.settings, key))
      std::tie(sides.first[name], sides.second[name]) = *change;
  };
  add(servers_key, "train.ps");
  // The warm-up is the same wherever the fall ends.
  if (manifest.progress.step > config.train.schedule.warmup + 1)
    add(schedule_key, "the end of train.schedule");
  // A library that is rebuilt while its job is requeued must not fail that job.
  if (config.owner.empty() || changed_origin(manifest.settings, config.settings, job_key))
    add(library_key, "the library of train.model");
  return sides;
}

// The checkpoints of earlier releases have a quote in a class's name twice, as its table does.
std::string undoubled(std::string names) {
  for (size_t at = 0; (at = names.find("\"\"", at)) != std::string::npos; ++at) names.erase(at, 1);
  return names;
}

// With other numbers for the same words or classes, the weights would mean nothing.
void require_same_numbering(const Config& config, const fs::path& checkpoint,
                            const checkpoint::Manifest& manifest) {
  for (const auto& [name, now] : config.files) {
    const auto stored = manifest.files.find(name);
    const bool words = name == vocabulary_file;
    if ((words || name == classes_file) && stored != manifest.files.end() &&
        !now.starts_with(stored->second) && !now.starts_with(undoubled(stored->second))) {
      throw InputError(
          "the data numbers its {} otherwise than the checkpoint {}. `sgang checkpoint export "
          "CHECKPOINTS DIR/` writes its {}: {}; or pass --fresh to start again",
          words ? "tokens" : "classes", checkpoint.native(), name,
          words ? "give that as train.bert.vocabulary" : "label the data by its lines, from 0");
    }
  }
}

// A DeepSpeed file turns these on without a word, so the user has nothing to take out.
void require_unchanged(const fs::path& checkpoint, const Settings& stored, const Settings& wanted) {
  std::string options;
  for (const auto& [key, off] : {std::pair("train.clip", "0"), {"train.schedule.lag", "false"}}) {
    if (wanted.contains(key) && !stored.contains(key))
      options += fmt::format(" --set {}={}", key, off);
  }
  try {
    checkpoint::require_same_settings(checkpoint, stored, wanted);
  } catch (const InputError& error) {
    if (options.empty()) throw;
    throw InputError("{} To go on as before, add{}.", error.what(), options);
  }
}

// Where the checkpoint is, against the job's end.
std::strong_ordering compare_with_end(const TrainConfig& train, const checkpoint::Progress& at) {
  if (train.steps != 0) return at.step <=> train.steps;
  return std::pair(at.epoch, at.offset) <=> std::pair(train.epochs, uint64_t{0});
}

}  // namespace

void describe_origins(Config& config) {
  const TrainConfig& train = config.train;
  Settings& settings = config.settings;
  if (train.model.kind == ModelKind::bert) settings[pretrained_key] = "none";
  if (const BertConfig& bert = train.bert; !bert.pretrained.empty()) {
    std::vector<fs::path> files;
    for (const std::string& name : list_directory(bert.pretrained)) {
      if (name.starts_with("model") && name.ends_with(".safetensors"))
        files.push_back(fs::path(bert.pretrained) / name);
    }
    // The rest of its config.json shows in the tensors' shapes, and its tokenizer in the data.
    settings[pretrained_key] =
        with_checksum(bert.pretrained, files, fmt::format("{} {}", bert.heads, bert.epsilon));
  }
  if (train.has_own_model()) {
    settings[library_key] = with_checksum(train.model.library, {train.model.library}, "");
    settings[job_key] = config.owner;
  }
  settings[servers_key] = train.strategy == StrategyKind::ps && train.ps.async
                              ? fmt::format("async with staleness {} and scale_lr {}",
                                            train.ps.staleness, train.ps.scale_lr)
                              : "synchronous";
}

void describe_data(Config& config, const std::string& fingerprint, uint64_t samples) {
  const TrainConfig& train = config.train;
  config.settings[data_key] = fingerprint;
  if (train.schedule.type == ScheduleType::constant || train.schedule.steps != 0) return;
  config.settings[schedule_key] = fmt::format(
      "step {}", train.steps != 0 ? train.steps : train.epochs * divide_up(samples, train.batch));
}

void describe_processor(Config& config, const std::string& processor) {
  if (config.train.reproducible) config.settings[processor_key] = processor;
}

void require_continuable(const Config& config, const fs::path& checkpoint,
                         const checkpoint::Manifest& manifest) {
  if (const auto change = changed_origin(manifest.settings, config.settings, pretrained_key)) {
    throw InputError(
        "the checkpoint {} comes from another pretrained model:\n"
        "  train.bert.pretrained was {}, and is now {}\n"
        "A pretrained model is only where training starts, so --resume cannot apply it. Pass {}.",
        checkpoint.native(), change->first, change->second, start_again);
  }
  require_same_numbering(config, checkpoint, manifest);

  const TrainConfig& train = config.train;
  const auto [stored, wanted] = comparable(config, manifest);
  if (!config.accept_changes) require_unchanged(checkpoint, stored, wanted);
  const std::strong_ordering position = compare_with_end(train, manifest.progress);
  const char* const length = train.steps != 0 ? "train.steps" : "train.epochs";
  if (std::is_gt(position)) {
    throw InputError(
        "{0} is {1}, and the checkpoint {2} is past that, at step {3} after {4}. Steps cannot be "
        "taken back, even by --resume. Raise {0}, or pass {5}.",
        length, train.steps != 0 ? train.steps : train.epochs, checkpoint.native(),
        manifest.progress.step, counted(manifest.progress.epoch, "whole epoch"), start_again);
  }
  if (std::is_eq(position) && stored != wanted) {
    throw InputError(
        "the checkpoint {} is of the job's last step, so no step would be taken with the new "
        "settings:\n  {}\nRaise {} as well, or pass {}.",
        checkpoint.native(), join(checkpoint::changed_settings(stored, wanted), "\n  "), length,
        start_again);
  }
}

std::vector<std::string> changes_since(const Config& config, const checkpoint::Manifest& manifest) {
  auto [stored, wanted] = comparable(config, manifest);
  if (const auto change = changed_origin(manifest.settings, config.settings, library_key)) {
    const char* const name = "the library of train.model";
    std::tie(stored[name], wanted[name]) = *change;
  }
  std::vector<std::string> lines = checkpoint::changed_settings(stored, wanted);
  if (const auto change = changed_origin(manifest.settings, config.settings, processor_key)) {
    lines.push_back(fmt::format(
        "warning: the checkpoint was computed on {}, and this rank has {}. They may round "
        "otherwise, so the weights may not be those of an undisturbed run, bit for bit",
        change->first, change->second));
  }
  return lines;
}

}  // namespace sgang::engine
