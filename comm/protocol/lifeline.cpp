#include "comm/protocol/lifeline.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

namespace sgang::protocol {

constexpr size_t lifeline_size = sizeof(pthread_mutex_t);

Lifeline::Lifeline(const Fd& file) {
  void* const memory =
      ::mmap(nullptr, lifeline_size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return;
  mutex_.reset(static_cast<pthread_mutex_t*>(memory),
               [](pthread_mutex_t* mutex) { ::munmap(mutex, lifeline_size); });
}

fs::path Lifeline::path_beside(const fs::path& socket) { return socket.native() + ".life"; }

Lifeline Lifeline::create(const fs::path& socket) {
  const fs::path path = path_beside(socket);
  const Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const bool has_room = file && ::posix_fallocate(file.get(), 0, lifeline_size) == 0;
  Lifeline lifeline = has_room ? Lifeline(file) : Lifeline();
  if (!lifeline.mutex_) {
    ::unlink(path.c_str());
    return lifeline;
  }
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(lifeline.mutex_.get(), &attributes);
  ::pthread_mutexattr_destroy(&attributes);
  return lifeline;
}

Lifeline Lifeline::open(const fs::path& socket) {
  return Lifeline(Fd(::open(path_beside(socket).c_str(), O_RDWR | O_CLOEXEC)));
}

void Lifeline::lock() const {
  if (mutex_) ::pthread_mutex_lock(mutex_.get());
}

void Lifeline::unlock() const {
  if (mutex_) ::pthread_mutex_unlock(mutex_.get());
}

bool Lifeline::await_death() const {
  if (!mutex_) return false;
  const bool has_died = ::pthread_mutex_lock(mutex_.get()) == EOWNERDEAD;
  unlock();
  return has_died;
}

}  // namespace sgang::protocol
