#include "engine/data/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/error.h"

namespace sgang::engine {
namespace {

std::string version_of(const Fd& file, const fs::path& name) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_errno("cannot read {}", name.native());
  return fmt::format("{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

void Unmap::operator()(uint8_t* data) const { ::munmap(data, size); }

Mapping reserve_bytes(size_t size) {
  size = std::max<size_t>(size, 1);
  void* const data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw Error("out of memory: cannot allocate {} bytes", size);
  ::madvise(data, size, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(data), Unmap{size}};
}

Fd open_input(const fs::path& path) {
  // Opening a pipe would wait for its writer.
  Fd file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    throw InputError("cannot open {}: {}", path.native(), errno_text());
  }
  if (!S_ISREG(status.st_mode)) throw InputError("{} is not a regular file", path.native());
  return file;
}

uint64_t size_of(const Fd& file, const fs::path& name) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_errno("cannot read {}", name.native());
  return status.st_size;
}

void read_at(const Fd& file, const fs::path& name, uint64_t offset, void* into, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t got = ::pread(file.get(), static_cast<char*>(into) + done, size - done,
                                static_cast<off_t>(offset + done));
    if (got == 0) throw Error("{} was cut short while it was in use", name.native());
    if (got < 0 && errno != EINTR) throw_errno("cannot read {}", name.native());
    if (got > 0) done += static_cast<size_t>(got);
  }
}

Storage::Storage(Fd file, fs::path name, uint64_t size) : name_(std::move(name)) {
  if (size > most_held_bytes) {
    version_ = version_of(file, name_);
    file_ = std::move(file);
    return;
  }
  memory_ = reserve_bytes(size);
  read_at(file, name_, 0, memory_.get(), size);
}

const uint8_t* Storage::read(Range range, std::vector<uint8_t>& scratch) const {
  if (in_memory()) return memory_.get() + range.offset;
  scratch.resize(range.size);
  try {
    read_at(file_, name_, range.offset, scratch.data(), range.size);
  } catch (const Error&) {
    reopen();
    throw;
  }
  return scratch.data();
}

// For the next try: a handle that NFS calls stale stays so.
void Storage::reopen() const {
  const Fd again(::open(name_.c_str(), O_RDONLY | O_CLOEXEC));
  // Under the same number, which the fetching thread may be using.
  if (again && version_of(again, name_) == version_) ::dup3(again.get(), file_.get(), O_CLOEXEC);
}

void Storage::read_ahead(std::vector<Range> ranges) const {
  if (in_memory()) return;
  const std::scoped_lock lock(mutex_);
  wanted_ = std::move(ranges);
  if (!fetcher_.joinable()) {
    fetcher_ = std::jthread([this](const std::stop_token& stop) { fetch(stop); });
  }
  asked_.notify_one();
}

// The advice starts all the reads at once, but waits when the device's queue is full.
void Storage::fetch(const std::stop_token& stop) const {
  // The kernel cuts a piece of advice down to the device's window, which by default is this.
  constexpr size_t window = 128 << 10;
  std::unique_lock lock(mutex_);
  while (asked_.wait(lock, stop, [&] { return !wanted_.empty(); })) {
    const std::vector<Range> ranges = std::exchange(wanted_, {});
    lock.unlock();
    for (const auto& [offset, size] : ranges) {
      for (size_t done = 0; done < size && !stop.stop_requested(); done += window) {
        ::posix_fadvise(file_.get(), static_cast<off_t>(offset + done),
                        static_cast<off_t>(std::min(window, size - done)), POSIX_FADV_WILLNEED);
      }
    }
    lock.lock();
  }
}

}  // namespace sgang::engine
