#include "engine/checkpoint/reader.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/rescued_weights.h"

namespace sgang::checkpoint {
namespace {

// What differs between two maps of names to descriptions.
std::vector<std::string> differences(Settings stored, Settings wanted, const char* absent) {
  for (const auto& [name, value] : stored) wanted.try_emplace(name, absent);
  std::vector<std::string> lines;
  for (const auto& [name, value] : wanted) {
    if (const std::string& old = stored.try_emplace(name, absent).first->second; old != value)
      lines.push_back(fmt::format("{} was {}, and is now {}", name, old, value));
  }
  return lines;
}

Settings weight_shapes(const std::vector<Tensor>& tensors) {
  Settings shapes;
  for (const Tensor& tensor : tensors) {
    if (!tensor.name.starts_with(weights_prefix)) continue;
    shapes[tensor.name.substr(weights_prefix.size())] =
        fmt::format("[{}]", fmt::join(tensor.shape, ", "));
  }
  return shapes;
}

}  // namespace

void read_tensors(const fs::path& checkpoint, const Manifest& manifest,
                  std::span<const Slice> targets, Reading reading) {
  struct Coverage {
    uint64_t count = 0;
    const Slice* target = nullptr;
    std::vector<std::pair<uint64_t, uint64_t>> runs;
  };
  std::map<std::string, Coverage> tensors;
  for (const Tensor& tensor : manifest.tensors) tensors[tensor.name].count = tensor.count();
  for (const Slice& target : targets) {
    const auto stored = tensors.find(target.tensor.name);
    if (stored == tensors.end()) continue;
    if (stored->second.count != target.tensor.count()) {
      throw Damaged("{} has the wrong size", target.tensor.name);
    }
    stored->second.target = &target;
  }

  const Placer place = [&](const std::string& name, uint64_t first, uint64_t count) -> Wanted {
    const auto it = tensors.find(name);
    if (it == tensors.end() || first > it->second.count || count > it->second.count - first) {
      throw Damaged("a shard holds values of {} that the manifest does not list", quote(name));
    }
    it->second.runs.emplace_back(first, count);
    const Slice* const target = it->second.target;
    if (target == nullptr) return {};
    const uint64_t begin = std::max(first, target->first);
    const uint64_t end = std::min(first + count, target->first + target->values.size());
    if (begin >= end) return {};
    return {target->values.subspan(begin - target->first, end - begin), begin - first};
  };
  for (size_t i = 0; i < manifest.shards.size(); ++i) {
    read_shard(checkpoint / Shard::file_name(i), manifest.shards[i], place, reading);
  }

  for (auto& [name, coverage] : tensors) {
    std::ranges::sort(coverage.runs);
    uint64_t covered = 0;
    for (const auto& [first, count] : coverage.runs) {
      if (first != covered) throw Damaged("the shards hold {} with gaps or overlaps", name);
      covered += count;
    }
    if (covered != coverage.count) throw Damaged("the shards lack part of {}", name);
  }
}

bool use_newest(const std::vector<Entry>& entries,
                const std::function<void(const Entry&, const Manifest&)>& use,
                const std::function<Manifest(const fs::path&)>& read) {
  for (const Entry& entry : std::views::reverse(entries)) {
    try {
      use(entry, read(entry.path));
      return true;
    } catch (const Damaged& damage) {
      log_line(fmt::format("warning: passing over the damaged checkpoint {}: {}",
                           entry.path.native(), damage.what()));
    }
  }
  if (entries.empty()) return false;
  throw InputError("every checkpoint in {} is damaged; --fresh moves them aside and starts again",
                   entries.front().path.parent_path().native());
}

// A setting that only one side knows is one that a later release added, or that another setting
// makes irrelevant, and that other is then named.
std::vector<std::string> changed_settings(const Settings& stored, const Settings& wanted) {
  return differences(stored, wanted, "the default");
}

void require_same_settings(const fs::path& checkpoint, const Settings& stored,
                           const Settings& wanted) {
  const std::vector<std::string> lines = changed_settings(stored, wanted);
  if (lines.empty()) return;
  throw InputError(
      "settings that affect the result differ from those of the checkpoint {}:\n  {}\n"
      "Pass --resume to continue from it all the same, or --fresh to move the old checkpoints "
      "aside and start again.",
      checkpoint.native(), join(lines, "\n  "));
}

void require_same_weights(const fs::path& checkpoint, const std::vector<Tensor>& stored,
                          const std::vector<Tensor>& wanted) {
  const auto lines = differences(weight_shapes(stored), weight_shapes(wanted), "absent");
  if (lines.empty()) return;
  throw InputError(
      "the model does not fit the checkpoint {}:\n  {}\n"
      "Pass --fresh to move the old checkpoints aside and start again, or change checkpoint.dir.",
      checkpoint.native(), join(lines, "\n  "));
}

void require_shards(const fs::path& checkpoint, const Manifest& manifest) {
  if (manifest.parts.empty()) return;
  throw InputError(
      "the checkpoint {} holds the state of a script that uses sgang.keep or was rescued, and "
      "neither the engine nor sgang.Run can continue from it.\n"
      "`sgang checkpoint export` gives its weights. Pass --fresh to move the old checkpoints aside "
      "and start again, or change checkpoint.dir.",
      checkpoint.native());
}

void verify(const fs::path& checkpoint) {
  const Manifest manifest = read_manifest(checkpoint);
  if (!manifest.parts.empty()) return verify_parts(checkpoint, manifest);
  read_tensors(checkpoint, manifest, {});
  FrozenReader reader(checkpoint);
  for (const Frozen& tensor : manifest.frozen) reader.read(tensor);
}

}  // namespace sgang::checkpoint
