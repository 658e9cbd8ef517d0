#include "comm/core/tree_sum.h"

#include <algorithm>
#include <bit>

namespace sgang::comm {

Buffer TreeSum::buffer(float* values, size_t count) const {
  return {values, count, DataType::float32, device_ != nullptr ? Memory::device : Memory::host};
}

// A node of n leaves gives its left child the largest power of two below n.
bool TreeSum::is_subtree(size_t first, size_t end) const {
  const size_t width = std::bit_ceil(end - first);
  return first % width == 0 && (first + width == end || end == leaves_);
}

void TreeSum::fold(std::vector<Node>& stack, Node node, size_t count) const {
  while (!stack.empty()) {
    const Node left = stack.back();
    const size_t split = left.first + std::bit_floor(node.end - left.first - 1);
    if (node.first != split || !is_subtree(left.first, node.end)) break;
    if (count > 0 && device_ != nullptr) {
      device_->reduce(left.values, node.values, count, DataType::float32, Reduction::sum, nullptr);
    } else if (count > 0) {
      reduce(left.values, node.values, count, DataType::float32, Reduction::sum);
    }
    node = {left.first, node.end, left.values};
    stack.pop_back();
  }
  stack.push_back(node);
}

std::vector<TreeSum::Node> TreeSum::subtrees_of(int rank) const {
  const auto [first, count] = share_of(leaves_, communicator_->size(), rank);
  std::vector<Node> nodes;
  for (size_t leaf = first; leaf < first + count; ++leaf) fold(nodes, {leaf, leaf + 1}, 0);
  return nodes;
}

Share TreeSum::begin(Communicator& communicator) {
  communicator_ = &communicator;
  const Share mine = share_of(leaves_, communicator.size(), communicator.rank());
  next_leaf_ = mine.first;
  stack_.clear();
  return mine;
}

float* TreeSum::next() {
  if (levels_.size() == stack_.size()) levels_.push_back(allocate(device_, count_ * sizeof(float)));
  return static_cast<float*>(levels_[stack_.size()].get());
}

void TreeSum::push() {
  fold(stack_, {next_leaf_, next_leaf_ + 1, next()}, count_);
  ++next_leaf_;
}

const float* TreeSum::finish() {
  Communicator& communicator = *communicator_;
  const int size = communicator.size();
  const int rank = communicator.rank();
  if (size == 1) return stack_.front().values;
  // One sum is left, which has the same bits whichever way round it is taken.
  if (size == 2 && subtrees_of(0).size() == 1 && subtrees_of(1).size() == 1) {
    float* const values = stack_.front().values;
    communicator.run({.verb = Verb::allreduce, .buffer = buffer(values, count_)});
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
    received_count_ = incoming * mine.count;
    received_ = allocate(device_, received_count_ * sizeof(float));
  }
  if (!result_) result_ = allocate(device_, count_ * sizeof(float));

  std::vector<Ticket> tickets;
  const auto start = [&](Verb verb, int peer, float* values, size_t count) {
    tickets.push_back(
        communicator.start({.verb = verb, .buffer = buffer(values, count), .peer = peer}));
  };
  auto* room = static_cast<float*>(received_.get());
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) {
      for (Node& node : theirs[peer]) node.values += mine.first;
      continue;
    }
    for (Node& node : theirs[peer]) {
      node.values = std::exchange(room, room + mine.count);
      start(Verb::receive, peer, node.values, mine.count);
    }
    const Share part = share_of(count_, size, peer);
    for (const Node& node : stack_) start(Verb::send, peer, node.values + part.first, part.count);
  }
  for (const Ticket ticket : tickets) communicator.wait(ticket);

  std::vector<Node> root;
  for (const auto& nodes : theirs) {
    for (const Node& node : nodes) fold(root, node, mine.count);
  }
  auto* const result = static_cast<float*>(result_.get());
  if (device_ != nullptr) {
    device_->copy(result + mine.first, root.front().values, mine.count * sizeof(float), nullptr);
  } else {
    std::copy_n(root.front().values, mine.count, result + mine.first);
  }
  communicator.run({.verb = Verb::allgather, .buffer = buffer(result, count_)});
  return result;
}

}  // namespace sgang::comm
