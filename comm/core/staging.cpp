#include "comm/core/staging.h"

#include <map>

#include "comm/core/relay.h"

namespace sgang::comm {
namespace {

bool overlap(const Buffer& a, const Buffer& b) {
  const auto start = [](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); };
  return start(a) < start(b) + b.bytes() && start(b) < start(a) + a.bytes();
}

class Staged final : public Relay {
 public:
  Staged(std::unique_ptr<Communicator> inner, cuda::Device& device)
      : Relay(std::move(inner)), device_(device) {}
  ~Staged() override { close(); }

  Ticket start(const Operation& operation) override {
    const Buffer& buffer = operation.buffer;
    if (buffer.memory == Memory::host) return inner().start(operation);
    // Its values are not there until an earlier operation on the same memory has put them back.
    for (auto next = copies_.begin(); next != copies_.end();) {
      const auto& [ticket, earlier] = *next++;
      if (earlier.operation.verb != Verb::send && overlap(earlier.operation.buffer, buffer))
        wait(ticket);
    }
    Copy copy{operation, buffer.bytes()};
    if (const auto spare = spare_.lower_bound(copy.capacity); spare != spare_.end()) {
      copy.capacity = spare->first;
      copy.memory = std::move(spare_.extract(spare).mapped());
    } else {
      copy.memory = device_.allocate_pinned(copy.capacity);
    }
    if (operation.verb != Verb::receive) {
      device_.copy(copy.memory.get(), buffer.data, buffer.bytes(), operation.stream);
      device_.synchronize(operation.stream);
    }
    Operation on_host = operation;
    on_host.buffer = {copy.memory.get(), buffer.count, buffer.type};
    const Ticket ticket = inner().start(on_host);
    copies_.emplace(ticket, std::move(copy));
    return ticket;
  }

  void wait(Ticket ticket) override {
    inner().wait(ticket);
    const auto found = copies_.find(ticket);
    if (found == copies_.end()) return;
    const auto& [operation, capacity, memory] = found->second;
    if (operation.verb != Verb::send) {
      device_.copy(operation.buffer.data, memory.get(), operation.buffer.bytes(), operation.stream);
      device_.synchronize(operation.stream);
    }
    spare_.emplace(capacity, memory);
    copies_.erase(found);
  }

 private:
  struct Copy {
    Operation operation;
    size_t capacity = 0;
    cuda::Memory memory;
  };

  cuda::Device& device_;
  std::map<Ticket, Copy> copies_;
  std::multimap<size_t, cuda::Memory> spare_;  // locking memory takes longer than copying it
};

}  // namespace

std::unique_ptr<Backend> with_staging(std::unique_ptr<Backend> backend, cuda::Device& device) {
  return wrap_backend(std::move(backend), [&device](std::unique_ptr<Communicator> inner) {
    return std::make_unique<Staged>(std::move(inner), device);
  });
}

}  // namespace sgang::comm
