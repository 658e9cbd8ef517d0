#include "launcher/supervisor/inbox.h"

#include <sys/eventfd.h>

#include "base/error.h"
#include "base/text.h"

namespace sgang::supervisor {

Inbox::Inbox() : bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!bell_) throw_errno("cannot create an eventfd");
}

void Inbox::post(Event event) {
  const std::scoped_lock lock(mutex_);
  events_.push_back(std::move(event));
  ::eventfd_write(bell_.get(), 1);
}

void Inbox::in_background(std::function<void()> work) {
  threads_.push_back(std::async(std::launch::async, [work = std::move(work)] {
    try {
      work();
    } catch (const Error& error) {
      log_line(fmt::format("sgang: warning: {}", error.what()));
    }
  }));
}

std::vector<Event> Inbox::take() {
  std::erase_if(threads_, [](std::future<void>& thread) {
    const bool done = thread.wait_for(0s) == std::future_status::ready;
    if (done) thread.get();
    return done;
  });
  const std::scoped_lock lock(mutex_);
  if (eventfd_t count = 0; !events_.empty()) ::eventfd_read(bell_.get(), &count);
  return std::exchange(events_, {});
}

}  // namespace sgang::supervisor
