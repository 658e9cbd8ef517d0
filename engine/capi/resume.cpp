#include "engine/capi/resume.h"

#include <algorithm>

#include "base/text.h"
#include "engine/checkpoint/reader.h"

namespace sgang::capi {

Resume::Result Resume::run() {
  const checkpoint::Directory directory(config_.checkpoint.dir);
  // Before the claim: a run that is refused, also by its program, must not displace another.
  const std::vector<checkpoint::Entry> before = directory.committed();
  Result result{.loaded = load_newest(before)};
  result.incarnation = directory.claim(config_.owner, group_.communicator().generation().number);
  const std::vector<checkpoint::Entry> after = directory.committed();
  if (!after.empty() && (before.empty() || after.back().id != before.back().id))
    result.loaded = load_newest(after);
  for (const checkpoint::FrozenReader& reader : readers_) reader.repair_pool();
  return result;
}

std::optional<checkpoint::Entry> Resume::load_newest(
    const std::vector<checkpoint::Entry>& entries) {
  // Even with nothing to load, so that a state which cannot be saved is found before any training.
  State present(group_);
  program_.describe(present);
  std::optional<checkpoint::Entry> loaded;
  checkpoint::use_newest(entries, [&](const auto& entry, const checkpoint::Manifest& manifest) {
    if (!config_.accept_changes)
      checkpoint::require_same_settings(entry.path, manifest.settings, config_.settings);
    if (!program_.checks_shapes) {
      checkpoint::require_same_weights(entry.path, manifest.all_tensors(),
                                       present.listing().all_tensors());
    }
    into_.describe(manifest);
    checkpoint::read_tensors(entry.path, manifest, into_.make_room());
    read_frozen(readers_.emplace_back(entry.path), present);
    program_.load(manifest);
    loaded = entry;
  });
  return loaded;
}

// Every checkpoint may share a damaged file. But a program usually starts with the same content,
// from wherever it gets its pretrained model.
void Resume::read_frozen(checkpoint::FrozenReader& reader, State& present) {
  std::string staging;
  std::set<std::string> told;
  for (const checkpoint::Frozen& stored : into_.frozen()) {
    std::string_view content;
    try {
      content = reader.read(stored);
    } catch (const checkpoint::Damaged& damage) {
      const std::vector<checkpoint::Frozen>& own = present.frozen();
      const auto same = std::ranges::find(own, stored.tensor, &checkpoint::Frozen::tensor);
      if (same == own.end() || same->bytes != stored.bytes) throw;
      content = present.read_frozen(same - own.begin(), staging);
      if (checkpoint::fingerprint(content) != stored.fingerprint) throw;
      if (told.insert(stored.file).second)
        log_line(fmt::format("warning: {}; the program has the same values", damage.what()));
    }
    std::ranges::copy(content, into_.frozen(stored.tensor.name).begin());
  }
}

}  // namespace sgang::capi
