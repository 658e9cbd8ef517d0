#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/fault.h"
#include "base/text.h"

namespace sgang {

Fd open_file(const fs::path& path, int flags, unsigned mode) {
  Fd fd(::open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!fd) throw_errno("cannot open {}", path.native());
  return fd;
}

size_t read_fully(int fd, void* data, size_t size, const fs::path& name) {
  size_t done = 0;
  while (done < size) {
    const ssize_t got = ::read(fd, static_cast<char*>(data) + done, size - done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) throw_errno("cannot read {}", name.native());
    if (got > 0) done += static_cast<size_t>(got);
  }
  return done;
}

bool write_fully(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
  return true;
}

std::string read_file(const fs::path& path, size_t limit) {
  const Fd fd = open_file(path, O_RDONLY);
  std::string content;
  std::array<char, 16384> block{};
  while (const size_t got = read_fully(fd.get(), block.data(),
                                       std::min(block.size(), limit - content.size()), path)) {
    content.append(block.data(), got);
  }
  return content;
}

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw Error("cannot create the directory {}: {}", path.native(), error.message());
}

void refresh_if_missing(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error)) return;
  // Opening a directory makes an NFS client check the names that it holds for it.
  fs::path above;
  for (const fs::path& part : fs::absolute(path, error)) {
    if (!above.empty()) Fd(::open(above.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).reset();
    above /= part;
  }
}

std::vector<std::string> list_directory(const fs::path& path) {
  std::error_code error;
  std::vector<std::string> names;
  for (fs::directory_iterator it(path, error), end; !error && it != end; it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error("cannot list {}: {}", path.native(), error.message());
  }
  std::ranges::sort(names);
  return names;
}

void sync_directory(const fs::path& path) {
  const Fd fd = open_file(path.empty() ? "." : path, O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a directory, and have no need to.
  if (::fsync(fd.get()) != 0 && errno != EINVAL) throw_errno("cannot sync {}", path.native());
}

AtomicFile::AtomicFile(fs::path path, unsigned mode)
    : path_(std::move(path)),
      temporary_(path_.parent_path() / (".tmp-" + random_hex(8))),
      fd_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)) {
  if (!fd_) throw_errno("cannot write {}", path_.native());
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!write_fully(fd_.get(), bytes)) throw_errno("cannot write {}", path_.native());
  fault_point("file.written");
}

void AtomicFile::commit(Durability durability) {
  const bool synced = durability == Durability::synced;
  struct stat written{};
  // NFS may report a failed write only at fsync or close.
  if ((synced && ::fsync(fd_.get()) != 0) || ::fstat(fd_.get(), &written) != 0 ||
      ::close(fd_.release()) != 0) {
    throw_errno("cannot write {}", path_.native());
  }
  fault_point("file.synced");
  if (::rename(temporary_.c_str(), path_.c_str()) != 0) {
    // A rename that NFS had to send twice reports a failure although it took place.
    const int cause = errno;
    struct stat found{};
    if (::stat(path_.c_str(), &found) != 0 || found.st_ino != written.st_ino) {
      throw Error("cannot write {}: {}", path_.native(), errno_text(cause));
    }
  }
  temporary_.clear();
  fault_point("file.renamed");
  if (synced) sync_directory(path_.parent_path());
}

void replace_file(const fs::path& path, std::string_view content, Durability durability) {
  AtomicFile file(path);
  file.write(content);
  file.commit(durability);
}

}  // namespace sgang
