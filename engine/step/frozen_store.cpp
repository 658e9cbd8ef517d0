#include "engine/step/frozen_store.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <ranges>

#include "base/memory.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"

namespace sgang::engine {

struct FrozenStore::File {
  std::string name;
  uint64_t size = 0;
  std::string members;  // their fingerprints, which the name is made from
  // Until it is stored: one large tensor, on huge pages, or several small ones.
  Floats large;
  std::string small;
  std::atomic<bool> stored = false;
  std::atomic<bool> lost = false;

  void add(std::string_view bytes, bool alone) {
    size += bytes.size();
    if (!alone) return void(small += bytes);
    large = Floats(divide_up(bytes.size(), sizeof(float)));
    std::memcpy(large.data(), bytes.data(), bytes.size());
  }
  std::string_view copy() const {
    return {small.empty() ? reinterpret_cast<const char*>(large.data()) : small.data(), size};
  }
  void note_stored() {
    stored = true;
    large = {};
    std::string().swap(small);
  }
};

namespace {

// Up to this size a tensor is in the manifest, so that a counter costs no file.
constexpr size_t largest_inline = 256;
// From this size it has a file to itself, which no other tensor can keep from being removed.
constexpr size_t smallest_alone = size_t{1} << 20;

template <typename Bits>
bool exceeds_infinity(std::string_view bytes, Bits infinity) {
  constexpr Bits without_sign = std::numeric_limits<Bits>::max() >> 1;
  Bits carries = 0;
  for (size_t at = 0; at + sizeof(Bits) <= bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + at, sizeof bits);
    // This borrows from the sign bit only for a NaN, and unlike a comparison it vectorizes.
    carries |= static_cast<Bits>(infinity - (bits & without_sign));
  }
  return carries > without_sign;
}

bool has_nan(const std::string& type, std::string_view bytes) {
  if (type == "F16") return exceeds_infinity<uint16_t>(bytes, 0x7c00);
  if (type == "BF16") return exceeds_infinity<uint16_t>(bytes, 0x7f80);
  if (type == "F32") return exceeds_infinity<uint32_t>(bytes, 0x7f80'0000);
  return type == "F64" && exceeds_infinity<uint64_t>(bytes, 0x7ff0'0000'0000'0000);
}

}  // namespace

std::shared_ptr<FrozenStore::File> FrozenStore::new_file() {
  auto file = std::make_shared<File>();
  const std::scoped_lock lock(mutex_);
  files_.push_back(file);
  return file;
}

void FrozenStore::learn_from_newest_checkpoint() {
  const std::vector<checkpoint::Entry> entries = checkpoint::Directory(directory_).committed();
  checkpoint::Manifest manifest;
  for (const checkpoint::Entry& entry : std::views::reverse(entries)) {
    try {
      manifest = checkpoint::read_manifest(entry.path);
      break;
    } catch (const Error&) {
      continue;
    }
  }
  std::map<std::string, std::shared_ptr<File>> files;
  for (const checkpoint::Frozen& tensor : manifest.frozen) {
    last_taken_.try_emplace(tensor.tensor.name, tensor.fingerprint);
    Place& place = places_[tensor.fingerprint];
    if (!place.file.expired() || !checkpoint::Pool::is_file_name(tensor.file)) continue;
    std::shared_ptr<File>& file = files[tensor.file];
    if (!file) file = new_file();
    file->size = std::max(file->size, tensor.offset + tensor.bytes);
    file->stored = true;
    place = {file, tensor.offset};
  }
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, file] : files) {
    file->name = name;
    published_.push_back(file);
    taken_.push_back(file);
  }
}

void FrozenStore::forget_missing_files() {
  std::set<std::shared_ptr<File>> files;
  for (const auto& [print, place] : places_) files.insert(place.file.lock());
  const checkpoint::Pool pool(directory_);
  for (const std::shared_ptr<File>& file : files) {
    if (file && file->stored && !pool.has(file->name, file->size)) file->lost = true;
  }
}

FrozenStore::Snapshot FrozenStore::take(std::vector<checkpoint::Frozen> tensors,
                                        const Source& source, Check check) {
  const auto needs_file = [](const auto& tensor) { return tensor.bytes > largest_inline; };
  const bool learn = !has_looked_ && std::ranges::any_of(tensors, needs_file);
  has_looked_ |= learn;
  try {
    if (learn) learn_from_newest_checkpoint();
    if (learn || check == Check::files_exist) forget_missing_files();
  } catch (const Error&) {
    // Training does not wait for the directory. The write will, and it finds a file that has gone.
    has_looked_ = has_looked_ && !learn;
  }
  std::erase_if(places_, [](const auto& entry) { return entry.second.file.expired(); });

  Snapshot snapshot{std::move(tensors)};
  std::vector<std::shared_ptr<File>> file_of(snapshot.tensors.size());
  // Small tensors share a file. Those that have changed before will again, so they have their own.
  std::array<std::shared_ptr<File>, 2> shared;
  for (size_t i = 0; i < snapshot.tensors.size(); ++i) {
    checkpoint::Frozen& tensor = snapshot.tensors[i];
    const std::string& name = tensor.tensor.name;
    const std::string_view bytes = source(i);
    tensor.fingerprint = checkpoint::fingerprint(bytes);
    const bool seen = !last_taken_.insert_or_assign(name, tensor.fingerprint).second;
    const bool weight = name.starts_with(checkpoint::weights_prefix);
    if (!needs_file(tensor)) {
      tensor.hex = to_hex(bytes);
      if (weight && has_nan(tensor.type, bytes)) snapshot.not_finite = name;
      continue;
    }
    Place& place = places_[tensor.fingerprint];
    std::shared_ptr<File>& file = file_of[i] = place.file.lock();
    if (!file || file->lost) {
      std::shared_ptr<File>& common = shared.at(seen ? 1 : 0);
      const bool alone = bytes.size() >= smallest_alone;
      if (!alone && !common) common = new_file();
      file = alone ? new_file() : common;
      place = {file, file->size, has_nan(tensor.type, bytes)};
      file->add(bytes, alone);
      file->members += tensor.fingerprint;
    }
    tensor.offset = place.offset;
    if (weight && place.has_nan) snapshot.not_finite = name;
  }

  const std::scoped_lock lock(mutex_);
  std::erase_if(files_, [](const std::weak_ptr<File>& each) { return each.expired(); });
  std::set<File*> listed;
  for (size_t i = 0; i < file_of.size(); ++i) {
    const std::shared_ptr<File>& file = file_of[i];
    if (!file) continue;
    if (file->name.empty()) file->name = checkpoint::Pool::file_name(file->members);
    snapshot.tensors[i].file = file->name;
    if (listed.insert(file.get()).second) snapshot.files.push_back(file);
  }
  taken_ = snapshot.files;
  return snapshot;
}

void FrozenStore::write(const Snapshot& snapshot, const fs::path& checkpoint) {
  if (snapshot.files.empty()) return;
  const std::scoped_lock lock(disk_mutex_);
  const checkpoint::Pool pool(directory_);
  for (const std::shared_ptr<File>& file : snapshot.files) {
    if (!file->stored) {
      pool.add(checkpoint, file->name, file->copy());
      file->note_stored();
    } else if (pool.has(file->name, file->size)) {
      pool.lend(checkpoint, file->name);
    } else {
      file->lost = true;
      throw Error("{} has gone", (pool.path() / file->name).native());
    }
  }
}

void FrozenStore::published(const Snapshot& snapshot, bool sweep) {
  const std::scoped_lock disk_lock(disk_mutex_);
  std::set<std::string> in_use;
  {
    const std::scoped_lock lock(mutex_);
    published_ = snapshot.files;
    if (!sweep) return;
    for (const std::weak_ptr<File>& each : files_) {
      if (const auto file = each.lock()) in_use.insert(file->name);
    }
  }
  checkpoint::Directory(directory_).prune_pool(in_use);
}

}  // namespace sgang::engine
