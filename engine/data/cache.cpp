#include "engine/data/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/fault.h"
#include "base/text.h"

namespace sgang::engine {
namespace {

// Raise it when the layout changes, or what any format makes of its input.
constexpr uint64_t cache_version = 2;

// An entry is its bytes, each note after its length, and then this.
struct Trailer {
  uint64_t size = 0;
  uint64_t checksum = 0;
  uint64_t notes_size = 0;
  uint64_t notes_checksum = 0;  // seeded with `checksum`
  uint64_t version = cache_version;
  std::array<char, 8> magic{'s', 'g', 'a', 'n', 'g', 'd', 'a', 't'};
};

std::optional<CacheEntry> read_entry(Fd file, const fs::path& name) {
  const uint64_t size = size_of(file, name);
  Trailer trailer;
  if (size < sizeof trailer) return std::nullopt;
  const uint64_t end = size - sizeof trailer;
  read_at(file, name, end, &trailer, sizeof trailer);
  if (trailer.magic != Trailer().magic || trailer.version != cache_version || trailer.size > end ||
      trailer.notes_size != end - trailer.size) {
    return std::nullopt;
  }
  std::string notes(trailer.notes_size, '\0');
  read_at(file, name, trailer.size, notes.data(), notes.size());
  if (XXH3_64bits_withSeed(notes.data(), notes.size(), trailer.checksum) !=
      trailer.notes_checksum) {
    return std::nullopt;
  }
  CacheEntry entry{std::make_shared<Storage>(std::move(file), name, trailer.size), trailer.size,
                   trailer.checksum};
  if (std::vector<uint8_t> unused;
      entry.bytes->in_memory() &&
      XXH3_64bits(entry.bytes->read({0, entry.size}, unused), entry.size) != entry.checksum) {
    return std::nullopt;
  }
  for (size_t at = 0; at + sizeof(uint64_t) <= notes.size();) {
    uint64_t length = 0;
    std::memcpy(&length, &notes[at], sizeof length);
    at += sizeof length;
    at += entry.notes.emplace_back(notes.substr(at, length)).size();
  }
  return entry;
}

// A damaged entry is removed.
std::optional<CacheEntry> find_entry(const fs::path& path) {
  refresh_if_missing(path);
  Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  auto entry = read_entry(std::move(file), path);
  if (!entry) ::unlink(path.c_str());
  return entry;
}

// A source is opened, since NFS may answer stat() from memory. Its first bytes tell apart most
// files that were written within one tick of the clock.
std::string entry_name(const CacheKey& key) {
  Checksum checksum;
  for (const std::string& setting : key.settings) checksum.add_text(setting);
  for (const fs::path& source : key.sources) {
    const Fd file = open_input(source);
    struct stat status{};
    if (::fstat(file.get(), &status) != 0) throw_errno("cannot read {}", source.native());
    checksum.add_text(fmt::format("{} {} {}.{} {}.{}",
                                  fs::absolute(source).lexically_normal().native(), status.st_size,
                                  status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                                  status.st_ctim.tv_sec, status.st_ctim.tv_nsec));
    std::array<char, 4096> start{};
    checksum.add(start.data(), read_fully(file.get(), start.data(), start.size(), source));
  }
  return fmt::format("{}-v{}-{:016x}", key.kind, cache_version, checksum.value());
}

// Lets one process do the work while the others wait. It only saves work, so a process goes on
// without it where the file system has no locks, or when the holder is frozen.
class Turn {
 public:
  explicit Turn(const fs::path& entry)
      : path_(entry.native() + ".lock"),
        file_(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    using namespace std::chrono_literals;
    using Clock = std::chrono::steady_clock;
    uint64_t last_beat = 0;
    auto heard = Clock::now();
    for (auto pause = 2ms; ::flock(file_.get(), LOCK_EX | LOCK_NB) != 0;
         pause = std::min(pause * 3 / 2, 1000ms)) {
      if (errno != EWOULDBLOCK || Clock::now() - heard > 30s) return;
      std::this_thread::sleep_for(pause);
      refresh_if_missing(entry);
      if (::access(entry.c_str(), F_OK) == 0) return;
      if (const uint64_t beat = read_beat(); std::exchange(last_beat, beat) != beat) {
        heard = Clock::now();
      }
    }
    heart_ = std::jthread([this](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any never;
      for (uint64_t beat = 1;
           !never.wait_for(lock, stop, 2s, [&] { return stop.stop_requested(); }); ++beat) {
        if (::pwrite(file_.get(), &beat, sizeof beat, 0) > 0) ::fdatasync(file_.get());
      }
    });
  }

 private:
  // NFS shows another node's writes only to a fresh open().
  uint64_t read_beat() const {
    uint64_t beat = 0;
    const Fd file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
    return ::read(file.get(), &beat, sizeof beat) == sizeof beat ? beat : 0;
  }

  fs::path path_;
  Fd file_;
  std::jthread heart_;
};

// The cache holds copies of data that others may not be allowed to read, so each user has a folder
// that only they can enter. Users who share a checkpoint directory get one each.
fs::path private_folder(const fs::path& cache) {
  if (cache.has_parent_path()) make_directories(cache.parent_path());
  for (const fs::path& folder :
       {cache, fs::path(fmt::format("{}-{}", cache.native(), ::geteuid()))}) {
    if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
      throw_errno("cannot create {}", folder.native());
    }
    struct stat status{};
    if (::stat(folder.c_str(), &status) == 0 && (status.st_mode & 077) != 0) {
      // An existing folder may be open to others. If this fails, each file is still private.
      ::chmod(folder.c_str(), status.st_mode & 07700);
    }
    if (::access(folder.c_str(), R_OK | W_OK | X_OK) == 0) return folder;
    if (errno != EACCES) break;
  }
  throw_errno("cannot write in {}", cache.native());
}

// By link(), where there is one. A rename could replace the file of a faster process, and on NFS
// that takes it away from those who are reading it.
void publish_entry(const fs::path& part, const fs::path& path) {
  if (::link(part.c_str(), path.c_str()) == 0 || errno == EEXIST) return;
  refresh_if_missing(path);
  if (::access(path.c_str(), F_OK) != 0 && ::rename(part.c_str(), path.c_str()) != 0) {
    throw_errno("cannot write {}", path.native());
  }
}

}  // namespace

void EntryWriter::flush() {
  checksum_.add(buffer_.data(), buffer_.size());
  size_ += buffer_.size();
  if (!write_fully(file_.get(), buffer_)) throw_errno("cannot write {}", name_.native());
  buffer_.clear();
  fault_point("data.written");
}

void EntryWriter::finish(const Notes& notes) {
  flush();
  for (const std::string& note : notes) {
    const uint64_t length = note.size();
    buffer_.append(reinterpret_cast<const char*>(&length), sizeof length).append(note);
  }
  const uint64_t checksum = checksum_.value();
  const Trailer trailer{size_, checksum, buffer_.size(),
                        XXH3_64bits_withSeed(buffer_.data(), buffer_.size(), checksum)};
  buffer_.append(reinterpret_cast<const char*>(&trailer), sizeof trailer);
  flush();
}

CacheEntry cached(const fs::path& cache, const CacheKey& key,
                  const std::function<Notes(EntryWriter&)>& fill) {
  if (cache.empty()) {
    Fd memory(::memfd_create("sgang-data", MFD_CLOEXEC));
    if (!memory) throw_errno("cannot hold the data in memory");
    const fs::path name = "the data in memory";
    EntryWriter writer(memory, name);
    writer.finish(fill(writer));
    return read_entry(std::move(memory), name).value();
  }
  const std::string name = entry_name(key);
  if (auto entry = find_entry(cache / name)) return *std::move(entry);
  const fs::path folder = private_folder(cache);
  const fs::path path = folder / name;
  const Turn turn(path);
  if (auto entry = find_entry(path)) return *std::move(entry);

  const std::string parts = name + ".part-";
  const fs::path part = folder / (parts + random_hex(8));
  try {
    Fd file = open_file(part, O_WRONLY | O_CREAT | O_EXCL, 0600);
    EntryWriter writer(file, part);
    writer.finish(fill(writer));
    // NFS may report a failed write only at fsync or close.
    if (::fsync(file.get()) != 0 || ::close(file.release()) != 0) {
      throw_errno("cannot write {}", part.native());
    }
    if (entry_name(key) != name) {
      throw Error("{} or a file beside it changed while it was read", key.sources[0].native());
    }
    fault_point("data.synced");
    publish_entry(part, path);
    fault_point("data.published");
  } catch (const Error&) {
    ::unlink(part.c_str());
    // A faster process may have finished, and removed our part.
    if (auto entry = find_entry(path)) return *std::move(entry);
    throw;
  }
  for (const std::string& other : list_directory(folder)) {
    if (other.starts_with(parts)) ::unlink((folder / other).c_str());
  }
  if (auto entry = find_entry(path)) return *std::move(entry);
  throw Error("{} does not read back as it was written", path.native());
}

}  // namespace sgang::engine
