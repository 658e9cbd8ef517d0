#include "engine/checkpoint/directory.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/clock.h"
#include "base/fault.h"
#include "base/json.h"
#include "base/outage.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"

namespace sgang::checkpoint {
namespace {

constexpr const char* manifest_name = "manifest.json";

struct Claim {
  int version = 1;
  uint64_t incarnation = 0;
  std::string owner;
  uint64_t generation = 0;
  // The checkpoints that were committed when it was made. Any other of an older incarnation is
  // late.
  std::set<std::string> inherits;
};
SGANG_JSON_FIELDS(Claim, version, incarnation, owner, generation, inherits)

fs::path claim_path(const fs::path& directory, uint64_t incarnation) {
  return directory / "claims" / fmt::format("{:09}", incarnation);
}

std::vector<uint64_t> claim_numbers(const fs::path& directory) {
  std::vector<uint64_t> numbers;
  for (const std::string& name : list_directory(directory / "claims")) {
    if (const auto number = to_number<uint64_t>(name)) numbers.push_back(*number);
  }
  return numbers;
}

// A claim is empty between its creation and its filling in, and stays so if its maker died then.
// Those up to number `after` are not read.
Claim latest_claim(const fs::path& directory, uint64_t after = 0) {
  const std::vector<uint64_t> numbers = claim_numbers(directory);
  for (const uint64_t number : std::views::reverse(numbers)) {
    if (number <= after) break;
    const std::string text = read_file(claim_path(directory, number));
    try {
      return parse_json(text).get<Claim>();
    } catch (const std::exception&) {
      continue;
    }
  }
  return {};
}

// The manifest goes first, so that a crash leaves an unfinished checkpoint and not a damaged one.
void remove_checkpoint(const fs::path& checkpoint) {
  std::error_code error;
  fs::remove(checkpoint / manifest_name, error);
  fault_point("checkpoint.removing");
  if (!error) fs::remove_all(checkpoint, error);
}

}  // namespace

bool is_committed(const fs::path& checkpoint) {
  // By listing: NFS may remember for a minute that a name did not exist.
  return std::ranges::count(list_directory(checkpoint), manifest_name) > 0;
}

Manifest read_manifest(const fs::path& checkpoint) {
  return decode_manifest(read_file(checkpoint / manifest_name));
}

Manifest await_manifest(const fs::path& checkpoint) {
  return outlast_outage([&] {
    refresh_if_missing(checkpoint / manifest_name);
    return read_manifest(checkpoint);
  });
}

std::vector<Entry> Directory::entries() const {
  refresh_if_missing(path_);
  const Claim latest = latest_claim(path_);
  std::vector<Entry> found;
  for (const std::string& name : list_directory(path_)) {
    const std::optional<Id> id = Id::parse(name);
    if (!id) continue;
    Entry& entry = found.emplace_back(Entry{*id, path_ / name});
    if (!is_committed(entry.path)) {
      // In an outage a whole checkpoint would look the same, and be removed as unfinished.
      require_reachable(path_);
      if (!is_committed(entry.path)) continue;
    }
    const bool late = id->incarnation < latest.incarnation && !latest.inherits.contains(name);
    entry.commitment = late ? Commitment::late : Commitment::committed;
  }
  std::ranges::sort(found, {}, &Entry::id);
  return found;
}

std::vector<Entry> Directory::committed() const {
  std::vector<Entry> found = entries();
  std::erase_if(found,
                [](const Entry& entry) { return entry.commitment != Commitment::committed; });
  return found;
}

uint64_t Directory::claim(const std::string& owner, uint64_t generation) const {
  make_directories(path_ / "claims");
  if (const Claim latest = latest_claim(path_);
      !owner.empty() && latest.owner == owner && latest.generation > generation) {
    throw Error("generation {} has been replaced by {}", generation, latest.generation);
  }
  Claim mine{.owner = owner, .generation = generation};
  // Checkpoints count too, for they may have been copied here without their claims.
  for (const uint64_t number : claim_numbers(path_)) mine.incarnation = number;
  for (const Entry& entry : entries()) {
    mine.incarnation = std::max(mine.incarnation, entry.id.incarnation);
  }
  while (!Fd(::open(claim_path(path_, ++mine.incarnation).c_str(),
                    O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))) {
    if (errno != EEXIST) throw_errno("cannot claim the checkpoint directory {}", path_.native());
  }
  fault_point("checkpoint.claiming");
  for (const Entry& entry : committed()) mine.inherits.insert(entry.id.name());
  replace_file(claim_path(path_, mine.incarnation), dump_json(mine) + '\n', Durability::synced);
  return mine.incarnation;
}

void Directory::commit(const Id& id, const Manifest& manifest) const {
  if (const Claim latest = latest_claim(path_, id.incarnation); latest.incarnation != 0) {
    throw InputError("another job ({}) has taken over the checkpoint directory {}",
                     latest.owner.empty() ? "sgang engine" : latest.owner, path_.native());
  }
  const std::vector<std::string> present = list_directory(path_of(id));
  std::vector<std::string> names;
  for (size_t i = 0; i < manifest.shards.size(); ++i) names.push_back(Shard::file_name(i));
  for (const Part& part : manifest.parts) names.push_back(part.file);
  for (const std::string& name : names) {
    const fs::path file = path_of(id) / name;
    if (std::ranges::binary_search(present, name) || fs::exists(file)) continue;
    require_reachable(path_);
    throw InputError(
        "{} was written but is not there; checkpoint.dir must be one directory that all "
        "nodes share",
        file.native());
  }
  fault_point("checkpoint.committing");
  replace_file(path_of(id) / manifest_name, encode_manifest(manifest), Durability::synced);
  sync_directory(path_);
}

void Directory::abandon_before(const Id& id) const {
  for (const Entry& entry : entries()) {
    if (entry.commitment != Commitment::unfinished || entry.id >= id) continue;
    remove_checkpoint(entry.path);
  }
}

void Directory::abandon(const Id& id) const {
  if (!is_committed(path_of(id))) remove_checkpoint(path_of(id));
}

void Directory::remove(const Id& id) const { remove_checkpoint(path_of(id)); }

std::vector<Id> Directory::prune(size_t keep, uint64_t good_step) const {
  const std::vector<Entry> all = committed();
  std::set<uint64_t> steps;
  std::vector<fs::path> unwanted;
  std::vector<Id> kept;
  bool has_good = false;
  for (const Entry& entry : std::views::reverse(all)) {
    const bool replaced = !steps.insert(entry.id.step).second;
    const bool last_good = entry.id.step <= good_step && !std::exchange(has_good, true);
    if (replaced || (steps.size() > keep && !last_good)) {
      unwanted.push_back(entry.path);
    } else {
      kept.push_back(entry.id);
    }
  }
  for (const fs::path& path : std::views::reverse(unwanted)) remove_checkpoint(path);
  std::ranges::reverse(kept);
  return kept;
}

void Directory::prune_pool(const std::set<std::string>& in_use) const {
  const Pool pool(path_);
  std::set<std::string> unused;
  for (const std::string& file : pool.files()) {
    if (!in_use.contains(file)) unused.insert(file);
  }
  if (unused.empty()) return;
  for (const Entry& entry : entries()) {
    if (entry.commitment == Commitment::unfinished) continue;
    try {
      for (const Frozen& tensor : read_manifest(entry.path).frozen) unused.erase(tensor.file);
    } catch (const Damaged&) {
      continue;  // Nothing will be read from it.
    }
  }
  for (const std::string& file : unused) pool.remove(file);
}

std::vector<Directory> Directory::later_loops() const {
  constexpr std::string_view prefix = "loop-";
  std::map<uint64_t, fs::path> by_number;
  for (const std::string& name : list_directory(path_)) {
    const auto number =
        name.starts_with(prefix) ? to_number<uint64_t>(name.substr(prefix.size())) : std::nullopt;
    // The claims tell it from a folder of the user's.
    if (std::error_code ignored; number && fs::is_directory(path_ / name / "claims", ignored))
      by_number[*number] = path_ / name;
  }
  std::vector<Directory> loops;
  loops.reserve(by_number.size());
  for (const auto& [number, path] : by_number) loops.emplace_back(path);
  return loops;
}

std::optional<fs::path> Directory::move_aside() const {
  const std::vector<Entry> all = entries();
  const std::vector<Directory> loops = later_loops();
  if (all.empty() && loops.empty()) return std::nullopt;
  std::string stamp = format_utc(unix_ms());
  std::erase_if(stamp, [](char c) { return c == ':' || c == '-'; });
  fs::path aside = path_ / ("replaced-" + stamp);
  const auto move = [](const fs::path& source, const fs::path& folder) {
    make_directories(folder);
    // A rename that NFS had to send twice reports a failure although it took place.
    const fs::path target = folder / source.filename();
    if (::rename(source.c_str(), target.c_str()) != 0 && (errno != ENOENT || !fs::exists(target)))
      throw_errno("cannot move {} aside", source.native());
  };
  for (const Entry& entry : all) move(entry.path, aside);
  for (const Directory& loop : loops) move(loop.path(), aside);
  const Pool pool(path_);
  for (const std::string& file : pool.files()) move(pool.path() / file, Pool(aside).path());
  pool.clear();
  sync_directory(path_);
  return aside;
}

}  // namespace sgang::checkpoint
