#include "comm/ucx/shared_memory.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "base/file.h"
#include "base/text.h"

namespace sgang::comm::ucx {
namespace {

constexpr size_t slots = 16;
constexpr size_t index_of(Lane lane) { return static_cast<size_t>(lane); }
constexpr size_t lane_count = index_of(Lane::count);
// A multiple of any size of page.
constexpr size_t header_bytes = size_t{64} << 10;

std::shared_ptr<char> map(int file, size_t offset, size_t bytes) {
  void* const data =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(offset));
  if (data == MAP_FAILED) throw_errno("cannot map shared memory");
  return {static_cast<char*>(data), [bytes](char* start) { ::munmap(start, bytes); }};
}

// Alike for two processes exactly when each can open the other's descriptors through /proc.
uint64_t host_key(const std::string& host) {
  std::string key = fmt::format("{} {} {} {}", host, read_file("/proc/sys/kernel/random/boot_id"),
                                ::geteuid(), ::getegid());
  for (const char* space : {"ipc", "pid", "user"}) {
    std::error_code ignored;
    key += fs::read_symlink(fs::path("/proc/self/ns") / space, ignored).native();
  }
  std::error_code ignored;
  const bool findable = fs::read_symlink("/proc/self", ignored) == std::to_string(::getpid());
  if (!findable || ::prctl(PR_GET_DUMPABLE) != 1) key += random_hex(8);
  return std::hash<std::string>{}(key);
}

}  // namespace

// A short fragment shares a cache line with the number that announces it.
struct alignas(128) SharedMemory::Slot {
  std::atomic<uint32_t> number;
  uint32_t size;
  Signature signature;
  uint64_t loan;  // `loans` if the bytes are in the slot
  std::array<char, 40> few;
  std::array<char, largest_fragment> many;

  char* bytes(size_t length) { return length <= few.size() ? few.data() : many.data(); }
};

struct SharedMemory::Header {
  uint64_t token;
  std::atomic<bool> sleeping;
};

struct SharedMemory::Queue {
  alignas(128) std::atomic<uint32_t> popped;
  std::array<Slot, slots> ring;
};

// All that one rank writes for another.
struct SharedMemory::Mailbox {
  std::array<Queue, lane_count> queues;
  std::array<std::array<char, largest_loan>, loans> lent;

  // Each starts on a page, so that its writer can map it alone.
  static constexpr size_t bytes() { return (sizeof(Mailbox) / header_bytes + 1) * header_bytes; }
};

struct SharedMemory::Peer {
  MemoryAddress address;
  bool to_open = false;  // its address is known, and has not been tried
  std::shared_ptr<char> header;
  std::shared_ptr<char> mapped;  // the mailbox that we write to; null if it cannot be reached
  Fd bell;
  Fd lifeline;
  std::array<uint32_t, lane_count> pushed{};
  std::array<uint32_t, lane_count> seen_popped{};  // its count, as of when we last needed it
  std::array<uint32_t, lane_count> popped{};

  Mailbox& outbound() const { return *reinterpret_cast<Mailbox*>(mapped.get()); }
  Slot& next_slot(Lane lane) const {
    return outbound().queues[index_of(lane)].ring[pushed[index_of(lane)] % slots];
  }
  bool holds_fewer_than(size_t fragments, Lane lane) {
    if (!mapped) return false;
    const size_t index = index_of(lane);
    if (pushed[index] - seen_popped[index] < fragments) return true;
    seen_popped[index] = outbound().queues[index].popped.load(std::memory_order_acquire);
    return pushed[index] - seen_popped[index] < fragments;
  }
};

SharedMemory::SharedMemory(const std::string& host)
    : memory_(::memfd_create("sgang", MFD_CLOEXEC)) {
  std::array<int, 2> bell{-1, -1};
  std::array<int, 2> lifeline{-1, -1};
  if (!memory_ || ::pipe2(bell.data(), O_CLOEXEC | O_NONBLOCK) != 0)
    throw_errno("cannot share memory");
  // One descriptor for both ends, so that the pipe never looks closed.
  const std::array<Fd, 2> ends{Fd(bell[0]), Fd(bell[1])};
  bell_ = open_file(fmt::format("/proc/self/fd/{}", bell[0]), O_RDWR | O_NONBLOCK);
  if (::pipe2(lifeline.data(), O_CLOEXEC) != 0) throw_errno("cannot share memory");
  ::close(lifeline[0]);
  lifeline_.reset(lifeline[1]);
  address_ = {host_key(host), std::hash<std::string>{}(random_hex(8)),
              ::getpid(),     memory_.get(),
              bell_.get(),    lifeline_.get()};
  if (::pwrite(memory_.get(), &address_.token, sizeof address_.token, 0) < 0)
    throw_errno("cannot share memory");
}

SharedMemory::~SharedMemory() = default;

void SharedMemory::set_peers(size_t count, int own) {
  peers_.resize(count);
  place_ = own;
  // Only the pages that are used take memory.
  bytes_ = header_bytes + count * Mailbox::bytes();
  if (::ftruncate(memory_.get(), static_cast<off_t>(bytes_)) != 0)
    throw_errno("cannot share memory");
  own_ = map(memory_.get(), 0, bytes_);
}

void SharedMemory::set_address(int place, const MemoryAddress& address) {
  peers_[place].address = address;
  peers_[place].to_open = true;
}

SharedMemory::Peer& SharedMemory::reach(int place) {
  Peer& peer = peers_[place];
  if (!std::exchange(peer.to_open, false)) return peer;
  const auto open = [&](int number, int flags, mode_t kind) {
    const std::string path = fmt::format("/proc/{}/fd/{}", peer.address.pid, number);
    struct stat status{};
    const bool right_kind = ::stat(path.c_str(), &status) == 0 && (status.st_mode & S_IFMT) == kind;
    Fd file(right_kind ? ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK) : -1);
    // These say nothing about the peer.
    if (right_kind && !file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
      throw_errno("cannot share memory");
    return file;
  };
  // The memory last: if that is still the peer's, then so were the pipes.
  peer.bell = open(peer.address.bell, O_RDWR, S_IFIFO);
  peer.lifeline = open(peer.address.lifeline, O_RDONLY, S_IFIFO);
  const Fd memory = open(peer.address.memory, O_RDWR, S_IFREG);
  uint64_t token = 0;
  // It may not have sized its memory yet. Both give it the same size.
  if (!peer.bell || !peer.lifeline || ::pread(memory.get(), &token, sizeof token, 0) < 0 ||
      token != peer.address.token || ::ftruncate(memory.get(), static_cast<off_t>(bytes_)) != 0) {
    return peer;
  }
  peer.header = map(memory.get(), 0, header_bytes);
  peer.mapped = map(memory.get(), header_bytes + place_ * Mailbox::bytes(), Mailbox::bytes());
  return peer;
}

SharedMemory::Mailbox& SharedMemory::inbound(int place) const {
  return *reinterpret_cast<Mailbox*>(own_.get() + header_bytes + place * Mailbox::bytes());
}

void SharedMemory::wake(Peer& peer) {
  if (!peer.mapped) return;
  std::atomic<bool>& sleeping = reinterpret_cast<Header*>(peer.header.get())->sleeping;
  if (sleeping.load(std::memory_order_relaxed) && sleeping.exchange(false))
    write_fully(peer.bell.get(), "!");
}

// The line that the reader is watching is written last, and once.
void SharedMemory::publish(Peer& peer, Lane lane, Signature signature, size_t bytes, size_t loan) {
  Slot& slot = peer.next_slot(lane);
  slot.size = static_cast<uint32_t>(bytes);
  slot.loan = loan;
  slot.signature = signature;
  slot.number.store(++peer.pushed[index_of(lane)], std::memory_order_release);
  wake(peer);
}

bool SharedMemory::push(int place, Lane lane, Signature signature, std::span<const char> bytes) {
  Peer& peer = reach(place);
  if (!peer.holds_fewer_than(slots, lane)) return false;
  std::copy_n(bytes.data(), bytes.size(), peer.next_slot(lane).bytes(bytes.size()));
  publish(peer, lane, signature, bytes.size(), loans);
  return true;
}

std::optional<SharedMemory::Fragment> SharedMemory::peek(int place, Lane lane) {
  const uint32_t popped = peers_[place].popped[index_of(lane)];
  Mailbox& mailbox = inbound(place);
  Slot& slot = mailbox.queues[index_of(lane)].ring[popped % slots];
  if (slot.number.load(std::memory_order_acquire) != popped + 1) return std::nullopt;
  char* const data = slot.loan < loans ? mailbox.lent[slot.loan].data() : slot.bytes(slot.size);
  return Fragment{slot.signature, {data, slot.size}};
}

void SharedMemory::pop(int place, Lane lane) {
  Peer& peer = reach(place);
  Queue& queue = inbound(place).queues[index_of(lane)];
  queue.popped.store(++peer.popped[index_of(lane)], std::memory_order_release);
  wake(peer);
}

bool SharedMemory::can_lend(int place) {
  return reach(place).holds_fewer_than(slots, Lane::collective);
}

char* SharedMemory::loan(int place, size_t which) {
  return peers_[place].outbound().lent[which].data();
}

void SharedMemory::lend(int place, Signature signature, size_t which, size_t bytes) {
  publish(peers_[place], Lane::collective, signature, bytes, which);
}

bool SharedMemory::returned(int place, size_t ago) {
  return peers_[place].holds_fewer_than(ago, Lane::collective);
}

bool SharedMemory::alive(int place) {
  const Peer& peer = reach(place);
  // With nothing written, a pipe reads as ended once it has no writer.
  char byte = 0;
  return peer.mapped && ::read(peer.lifeline.get(), &byte, 1) != 0;
}

bool SharedMemory::prepare_to_sleep() {
  std::array<char, 64> rings{};
  while (::read(bell_.get(), rings.data(), rings.size()) > 0) {
  }
  return !reinterpret_cast<Header*>(own_.get())->sleeping.exchange(true);
}

}  // namespace sgang::comm::ucx
