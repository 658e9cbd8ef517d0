#include "comm/core/tree_sum.h"

#include <bit>
#include <cstring>

namespace sgang::comm {

Buffer TreeSum::in(const cuda::Memory& memory, size_t count) const {
  return {memory.get(), count, type_, device_ != nullptr ? Memory::device : Memory::host};
}

// A node of n leaves gives its left child the largest power of two below n.
bool TreeSum::is_subtree(size_t first, size_t end) const {
  const size_t width = std::bit_ceil(end - first);
  return first % width == 0 && (first + width == end || end == leaves_);
}

void TreeSum::fold(std::vector<Node>& stack, Node node) const {
  const size_t count = node.values.count;
  while (!stack.empty()) {
    const Node left = stack.back();
    const size_t split = left.first + std::bit_floor(node.end - left.first - 1);
    if (node.first != split || !is_subtree(left.first, node.end)) break;
    if (count > 0 && device_ != nullptr) {
      device_->reduce(left.values.data, node.values.data, count, type_, Reduction::sum, nullptr);
    } else if (count > 0) {
      reduce(left.values.data, node.values.data, count, type_, Reduction::sum);
    }
    node = {left.first, node.end, left.values};
    stack.pop_back();
  }
  stack.push_back(node);
}

std::vector<TreeSum::Node> TreeSum::subtrees_of(int rank) const {
  const auto [first, count] = share_of(leaves_, communicator_->size(), rank);
  std::vector<Node> nodes;
  for (size_t leaf = first; leaf < first + count; ++leaf) fold(nodes, {leaf, leaf + 1});
  return nodes;
}

Share TreeSum::begin(Communicator& communicator) {
  communicator_ = &communicator;
  const Share mine = share_of(leaves_, communicator.size(), communicator.rank());
  next_leaf_ = mine.first;
  leaves_left_ = mine.count;
  stack_.clear();
  return mine;
}

Buffer TreeSum::next() {
  if (leaves_left_ == 0) throw Error("a tree sum has been given too many leaves");
  if (levels_.size() == stack_.size())
    levels_.push_back(allocate(device_, count_ * size_of(type_)));
  return in(levels_[stack_.size()], count_);
}

void TreeSum::push() {
  fold(stack_, {next_leaf_, next_leaf_ + 1, next()});
  ++next_leaf_;
  --leaves_left_;
}

Buffer TreeSum::finish() {
  if (leaves_left_ != 0) throw Error("a tree sum is finished before its last leaf");
  Communicator& communicator = *communicator_;
  const int size = communicator.size();
  const int rank = communicator.rank();
  if (size == 1) return stack_.front().values;
  // One sum is left, which has the same bits whichever way round it is taken.
  if (size == 2 && subtrees_of(0).size() == 1 && subtrees_of(1).size() == 1) {
    const Buffer values = stack_.front().values;
    communicator.run({.verb = Verb::allreduce, .buffer = values});
    return values;
  }

  const Share mine = share_of(count_, size, rank);
  std::vector<std::vector<Node>> theirs;
  size_t incoming = 0;
  for (int peer = 0; peer < size; ++peer) {
    theirs.push_back(peer == rank ? stack_ : subtrees_of(peer));
    if (peer != rank) incoming += theirs.back().size();
  }
  if (!received_ || received_count_ < incoming * mine.count) {
    received_ = allocate(device_, incoming * mine.count * size_of(type_));
    received_count_ = incoming * mine.count;
  }
  if (!result_) result_ = allocate(device_, count_ * size_of(type_));

  std::vector<Ticket> tickets;
  const auto start = [&](Verb verb, int peer, const Buffer& values) {
    tickets.push_back(communicator.start({.verb = verb, .buffer = values, .peer = peer}));
  };
  const Buffer room = in(received_, received_count_);
  size_t used = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) {
      for (Node& node : theirs[peer]) node.values = node.values.part(mine.first, mine.count);
      continue;
    }
    for (Node& node : theirs[peer]) {
      node.values = room.part(std::exchange(used, used + mine.count), mine.count);
      start(Verb::receive, peer, node.values);
    }
    const Share part = share_of(count_, size, peer);
    for (const Node& node : stack_)
      start(Verb::send, peer, node.values.part(part.first, part.count));
  }
  for (const Ticket ticket : tickets) communicator.wait(ticket);

  std::vector<Node> root;
  for (const auto& nodes : theirs) {
    for (const Node& node : nodes) fold(root, node);
  }
  const Buffer result = in(result_, count_);
  const Buffer own = result.part(mine.first, mine.count);
  if (device_ != nullptr) {
    device_->copy(own.data, root.front().values.data, own.bytes(), nullptr);
  } else if (own.count > 0) {
    std::memcpy(own.data, root.front().values.data, own.bytes());
  }
  communicator.run({.verb = Verb::allgather, .buffer = result});
  return result;
}

}  // namespace sgang::comm
