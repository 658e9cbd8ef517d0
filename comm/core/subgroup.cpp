#include "comm/core/subgroup.h"

#include <algorithm>

namespace sgang::comm {
namespace {

Reduction reduction_of(Combine combine) {
  return combine == Combine::min   ? Reduction::min
         : combine == Combine::max ? Reduction::max
                                   : Reduction::sum;
}

void multiply_into(const Buffer& into, const void* factors) {
  cuda::with_type(into.type, [&]<typename T>(T) {
    T* const values = static_cast<T*>(into.data);
    const T* const others = static_cast<const T*>(factors);
    for (size_t i = 0; i < into.count; ++i) {
      if constexpr (std::is_integral_v<T>) {
        // Unsigned, so that an overflow wraps round.
        values[i] =
            static_cast<T>(static_cast<uint64_t>(values[i]) * static_cast<uint64_t>(others[i]));
      } else {
        values[i] = cuda::narrow<T>(cuda::widen(values[i]) * cuda::widen(others[i]));
      }
    }
  });
}

}  // namespace

Subgroup::Subgroup(Communicator& communicator, const RequestKey& key, cuda::Device* device,
                   void* stream, Scratch scratch)
    : communicator_(communicator),
      whole_(key.ranks.empty()),
      members_(key.members(communicator.size())),
      place_(std::ranges::find(members_, communicator.rank()) - members_.begin()),
      device_(device),
      stream_(stream),
      scratch_(std::move(scratch)) {}

Subgroup::Parts Subgroup::even_parts(const Buffer& buffer, size_t row_count) const {
  Parts parts;
  for (size_t place = 0; place < size(); ++place) {
    const Share rows = share_of(row_count == 0 ? 0 : buffer.count / row_count, size(), place);
    parts.push_back(buffer.part(rows.first * row_count, rows.count * row_count));
  }
  return parts;
}

// Both ends know a message's length, so both leave out one that is empty.
void Subgroup::transfer(const std::vector<Message>& messages) {
  std::vector<Ticket> tickets;
  for (const auto& [verb, buffer, place] : messages) {
    if (buffer.count == 0) continue;
    tickets.push_back(communicator_.start(
        {.verb = verb, .buffer = buffer, .peer = members_[place % size()], .stream = stream_}));
  }
  for (const Ticket ticket : tickets) communicator_.wait(ticket);
}

void Subgroup::allreduce(const Buffer& buffer, Combine combine) {
  if (size() == 1 || buffer.count == 0) return;
  if (whole_ && combine != Combine::product) {
    return communicator_.run({.verb = Verb::allreduce,
                              .buffer = buffer,
                              .reduction = reduction_of(combine),
                              .stream = stream_});
  }
  const Parts parts = even_parts(buffer, 1);
  reduce_scatter(parts, combine);
  allgather(parts);
}

// A ring, in which each part ends its round at its owner.
void Subgroup::reduce_scatter(const Parts& parts, Combine combine) {
  const size_t previous = place_ + size() - 1;
  for (size_t step = 0; step + 1 < size(); ++step) {
    const Buffer& own = parts[(previous - step - 1) % size()];
    Buffer arrived = own;
    arrived.data = scratch_(own.bytes(), own.memory);
    transfer({{Verb::receive, arrived, previous},
              {Verb::send, parts[(previous - step) % size()], place_ + 1}});
    if (own.count == 0) continue;
    if (combine == Combine::product) {
      multiply_into(own, arrived.data);
    } else if (own.memory == Memory::host) {
      reduce(own.data, arrived.data, own.count, own.type, reduction_of(combine));
    } else {
      device_->reduce(own.data, arrived.data, own.count, own.type, reduction_of(combine), stream_);
    }
  }
}

void Subgroup::allgather(const Parts& parts) {
  Buffer all = parts[0];
  const auto is_as_long = [&](const Buffer& part) { return part.count == parts[0].count; };
  if (whole_ && size() > 1 && all.count > 0 && std::ranges::all_of(parts, is_as_long)) {
    all.count *= size();
    return communicator_.run({.verb = Verb::allgather, .buffer = all, .stream = stream_});
  }
  const size_t previous = place_ + size() - 1;
  for (size_t step = 0; step + 1 < size(); ++step) {
    transfer({{Verb::receive, parts[(previous - step) % size()], previous},
              {Verb::send, parts[(previous + 1 - step) % size()], place_ + 1}});
  }
}

void Subgroup::alltoall(const Parts& outgoing, const Parts& incoming) {
  std::vector<Message> messages;
  for (size_t place = 0; place < size(); ++place) {
    if (place == place_) continue;
    messages.push_back({Verb::receive, incoming[place], place});
    messages.push_back({Verb::send, outgoing[place], place});
  }
  transfer(messages);
}

// A binomial tree: in each step, all that have the values pass them on.
void Subgroup::broadcast(const Buffer& buffer, int root) {
  if (size() == 1 || buffer.count == 0) return;
  if (whole_) {
    return communicator_.run(
        {.verb = Verb::broadcast, .buffer = buffer, .peer = root, .stream = stream_});
  }
  const size_t first = std::ranges::find(members_, root) - members_.begin();
  const size_t distance = (place_ + size() - first) % size();
  for (size_t reached = 1; reached < size(); reached *= 2) {
    if (distance < reached && distance + reached < size()) {
      transfer({{Verb::send, buffer, place_ + reached}});
    } else if (distance >= reached && distance < 2 * reached) {
      transfer({{Verb::receive, buffer, place_ + size() - reached}});
    }
  }
}

}  // namespace sgang::comm
