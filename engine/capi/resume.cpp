#include "engine/capi/resume.h"

#include <algorithm>

#include "base/outage.h"
#include "base/text.h"
#include "engine/checkpoint/reader.h"

namespace sgang::capi {

Resume::Result Resume::run() {
  const checkpoint::Directory directory(config_.checkpoint.dir);
  const uint64_t generation = group_.communicator().generation().number;
  // A job's supervisor has made it, and an earlier generation may have saved there.
  if (generation > 1) await_directory(directory.path());
  const auto committed = [&] { return outlast_outage([&] { return directory.committed(); }); };
  // Before the claim: a run that is refused, also by its program, must not displace another.
  const std::vector<checkpoint::Entry> before = committed();
  Result result{.loaded = load_newest(before)};
  result.incarnation = outlast_outage([&] { return directory.claim(config_.owner, generation); });
  const std::vector<checkpoint::Entry> after = committed();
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
  const auto use = [&](const auto& entry, const checkpoint::Manifest& manifest) {
    checkpoint::require_shards(entry.path, manifest);
    if (!config_.accept_changes)
      checkpoint::require_same_settings(entry.path, manifest.settings, config_.settings);
    if (!program_.checks_shapes) {
      checkpoint::require_same_weights(entry.path, manifest.all_tensors(),
                                       present.listing().all_tensors());
    }
    into_.describe(manifest);
    outlast_outage([&] {
      checkpoint::read_tensors(entry.path, manifest, into_.make_room());
      checkpoint::FrozenReader reader(entry.path);
      try {
        read_frozen(reader, present);
      } catch (const checkpoint::Damaged&) {
        readers_.push_back(std::move(reader));
        throw;
      }
      readers_.push_back(std::move(reader));
    });
    program_.load(manifest);
    loaded = entry;
  };
  checkpoint::use_newest(entries, use, checkpoint::await_manifest);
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
