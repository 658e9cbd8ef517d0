#include "engine/checkpoint/frozen.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>

#include "base/outage.h"
#include "base/text.h"

namespace sgang::checkpoint {
namespace {

constexpr std::string_view file_prefix = "frozen-";
constexpr std::string_view file_suffix = ".bin";

// What is wrong with the tensor in that file, if anything.
std::optional<std::string> read_from(const fs::path& path, const Frozen& tensor,
                                     std::string& into) {
  refresh_if_missing(path);
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return "is missing";
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) throw_errno("cannot open {}", path.native());
  const auto size = static_cast<uint64_t>(status.st_size);
  if (tensor.offset > size || tensor.bytes > size - tensor.offset) return "ends early";
  if (::lseek(file.get(), static_cast<off_t>(tensor.offset), SEEK_SET) < 0)
    throw_errno("cannot read {}", path.native());
  into.resize(tensor.bytes);
  into.resize(read_fully(file.get(), into.data(), into.size(), path));
  if (fingerprint(into) != tensor.fingerprint) return "does not match its checksum";
  return std::nullopt;
}

}  // namespace

std::string fingerprint(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

size_t size_of_type(std::string_view type) {
  static const std::map<std::string_view, size_t> sizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
      {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
      {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
  const auto found = sizes.find(type);
  return found == sizes.end() ? 0 : found->second;
}

std::string Pool::file_name(std::string_view contents) {
  return fmt::format("{}{}{}", file_prefix, fingerprint(contents), file_suffix);
}

bool Pool::is_file_name(std::string_view name) {
  constexpr size_t digits = 32;
  return name.size() == file_prefix.size() + digits + file_suffix.size() &&
         name.starts_with(file_prefix) && name.ends_with(file_suffix) &&
         from_hex(name.substr(file_prefix.size(), digits)).has_value();
}

std::vector<std::string> Pool::files() const {
  refresh_if_missing(path_);
  if (std::error_code ignored; !fs::is_directory(path_, ignored)) return {};
  std::vector<std::string> names = list_directory(path_);
  std::erase_if(names, [](const std::string& name) { return !is_file_name(name); });
  return names;
}

bool Pool::has(const std::string& file, uint64_t least_bytes) const {
  refresh_if_missing(path_ / file);
  std::error_code error;
  const uint64_t size = fs::file_size(path_ / file, error);
  // Not to be had is not the same as gone.
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory) {
    throw Error("cannot read {}: {}", (path_ / file).native(), error.message());
  }
  return !error && size >= least_bytes;
}

void Pool::add(const fs::path& checkpoint, const std::string& file, std::string_view bytes) const {
  // In the checkpoint, so that what a dead writer leaves is removed with that.
  replace_file(checkpoint / file, bytes, Durability::synced);
  if (adopt(checkpoint, file)) return;
  if (::rename((checkpoint / file).c_str(), (path_ / file).c_str()) != 0 &&
      !has(file, bytes.size()))
    throw_errno("cannot move {} to {}", file, path_.native());
  sync_directory(path_);
}

void Pool::lend(const fs::path& checkpoint, const std::string& file) const {
  std::error_code ignored;
  fs::create_hard_link(path_ / file, checkpoint / file, ignored);
}

bool Pool::adopt(const fs::path& checkpoint, const std::string& file) const {
  make_subdirectory(path_);
  // A link cannot take the place of a file, and a rename can.
  const fs::path temporary = checkpoint / (".tmp-" + random_hex(8));
  std::error_code error;
  fs::create_hard_link(checkpoint / file, temporary, error);
  if (!error) fs::rename(temporary, path_ / file, error);
  ::unlink(temporary.c_str());
  if (!error) sync_directory(path_);
  return !error;
}

void Pool::remove(const std::string& file) const { ::unlink((path_ / file).c_str()); }

void Pool::clear() const {
  for (const std::string& file : files()) remove(file);
  ::rmdir(path_.c_str());
}

bool is_link_to_pool(const fs::path& file) {
  const fs::path checkpoint = file.parent_path();
  std::error_code ignored;
  return Pool::is_file_name(file.filename().native()) &&
         Id::parse(checkpoint.filename().native()) &&
         fs::equivalent(file, Pool::beside(checkpoint).path() / file.filename(), ignored);
}

std::string_view FrozenReader::read(const Frozen& tensor) {
  const std::string& name = tensor.tensor.name;
  if (const size_t each = size_of_type(tensor.type);
      each != 0 && (tensor.bytes % each != 0 || tensor.bytes / each != tensor.tensor.count())) {
    throw Damaged("{} has the wrong size", name);
  }
  if (tensor.file.empty()) {
    content_ = from_hex(tensor.hex).value_or("");
    if (content_.size() != tensor.bytes) throw Damaged("{} has the wrong size", name);
    return content_;
  }
  if (!Pool::is_file_name(tensor.file))
    throw Damaged("{} is no name for a file", quote(tensor.file));
  const auto in_pool = read_from(Pool::beside(checkpoint_).path() / tensor.file, tensor, content_);
  if (!in_pool) return content_;
  // In an outage every file is missing.
  require_reachable(checkpoint_);
  bad_in_pool_.insert(tensor.file);
  const auto own = read_from(checkpoint_ / tensor.file, tensor, content_);
  if (!own) return content_;
  bad_in_both_.insert(tensor.file);
  throw Damaged("{}, which holds {}, {}", tensor.file, name, own == "is missing" ? *in_pool : *own);
}

void FrozenReader::repair_pool() const {
  const Pool pool = Pool::beside(checkpoint_);
  for (const std::string& file : bad_in_pool_) {
    if (bad_in_both_.contains(file) || !pool.adopt(checkpoint_, file)) pool.remove(file);
  }
}

}  // namespace sgang::checkpoint
