#include "suite.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/memory.h"
#include "comm/core/fusion.h"
#include "comm/core/signature.h"

namespace sgang::test {
namespace {

using comm::Buffer;
using comm::DataType;
using comm::Reduction;
using comm::Verb;

// Small and whole, so that sums over 64 ranks are exact in every type. It repeats after a prime.
constexpr size_t period = 101;
int value_at(int rank, size_t index) {
  return static_cast<int>((index % period * (rank + 2) + rank) % 7 % 4);
}

std::vector<char> repeated(DataType type, size_t count, const std::function<int(size_t)>& value) {
  std::vector<char> bytes(count * comm::size_of(type));
  cuda::with_type(type, [&]<typename T>(T) {
    for (size_t i = 0; i < std::min(count, period); ++i) {
      const T one = cuda::narrow<T>(static_cast<float>(value(i)));
      std::memcpy(&bytes[i * sizeof one], &one, sizeof one);
    }
  });
  for (size_t have = period * comm::size_of(type); have < bytes.size(); have *= 2) {
    std::memcpy(&bytes[have], bytes.data(), std::min(have, bytes.size() - have));
  }
  return bytes;
}

std::vector<char> of_rank(DataType type, size_t count, int rank) {
  return repeated(type, count, [&](size_t i) { return value_at(rank, i); });
}

std::vector<char> of_all(DataType type, size_t count, int size, Reduction how) {
  return repeated(type, count, [&](size_t i) {
    int result = value_at(0, i);
    for (int rank = 1; rank < size; ++rank) {
      const int next = value_at(rank, i);
      result = how == Reduction::sum   ? result + next
               : how == Reduction::min ? std::min(result, next)
                                       : std::max(result, next);
    }
    return result;
  });
}

// A rank's own values, on the host or the device.
class Tensor {
 public:
  Tensor(cuda::Device* device, DataType type, size_t count, int rank)
      : device_(device), bytes_(of_rank(type, count, rank)), buffer_{bytes_.data(), count, type} {
    if (device == nullptr) return;
    memory_ = device->allocate(bytes_.size());
    device->copy(memory_.get(), bytes_.data(), bytes_.size(), nullptr);
    buffer_ = {memory_.get(), count, type, comm::Memory::device};
  }

  const Buffer& buffer() const { return buffer_; }

  void require(const std::vector<char>& wanted, Share part, const std::string& what) {
    if (device_ != nullptr) {
      device_->copy(bytes_.data(), memory_.get(), bytes_.size(), nullptr);
      device_->synchronize(nullptr);
    }
    const size_t width = comm::size_of(buffer_.type);
    if (part.count > 0 && std::memcmp(&bytes_[part.first * width], &wanted[part.first * width],
                                      part.count * width) != 0) {
      throw Error("wrong values after {}", what);
    }
  }

 private:
  cuda::Device* device_;
  std::vector<char> bytes_;
  cuda::Memory memory_;
  Buffer buffer_;
};

// What each end starts at once need not be what the other does, and one operation may use the
// last's result.
void check_order(comm::Communicator& communicator, cuda::Device* device) {
  constexpr size_t count = 20'000;
  constexpr DataType type = DataType::int32;
  const int rank = communicator.rank();
  Tensor first(device, type, count, rank);
  Tensor second(device, type, 2 * count, rank);
  if (rank == 0 && communicator.size() > 1) {
    for (const comm::Ticket ticket :
         {communicator.start({.verb = Verb::send, .buffer = first.buffer(), .peer = 1}),
          communicator.start({.verb = Verb::send, .buffer = second.buffer(), .peer = 1})}) {
      communicator.wait(ticket);
    }
  }
  for (Tensor* tensor : {&first, &second}) {
    if (rank != 1) break;
    communicator.run({.verb = Verb::receive, .buffer = tensor->buffer()});
    tensor->require(of_rank(type, 2 * count, 0), {0, tensor->buffer().count}, "two sends");
  }
  Tensor sum(device, type, count, rank);
  for (const comm::Ticket ticket : {communicator.start({Verb::reduce_scatter, sum.buffer()}),
                                    communicator.start({Verb::allgather, sum.buffer()})}) {
    communicator.wait(ticket);
  }
  sum.require(of_all(type, count, communicator.size(), Reduction::sum), {0, count},
              "two operations on one buffer");
}

}  // namespace

void check_size(comm::Communicator& communicator, cuda::Device* device, DataType type, size_t count,
                Reduction how) {
  const int rank = communicator.rank();
  const int size = communicator.size();
  const int before = (rank + size - 1) % size;
  // All are under way at once.
  std::vector<comm::Operation> operations{
      {.verb = Verb::allreduce, .reduction = how},
      {.verb = Verb::reduce_scatter, .reduction = how},
      {.verb = Verb::barrier},
      {.verb = Verb::allgather},
      {.verb = Verb::send, .peer = (rank + 1) % size},
      {.verb = Verb::receive, .peer = before},
      {.verb = Verb::broadcast, .peer = static_cast<int>(count % size)}};
  std::vector<Tensor> tensors;
  std::vector<comm::Ticket> tickets;
  for (comm::Operation& operation : operations) {
    if (operation.verb == Verb::barrier) {
      tensors.emplace_back(nullptr, type, 0, rank);
    } else {
      operation.buffer = tensors.emplace_back(device, type, count, rank).buffer();
    }
  }
  for (const comm::Operation& operation : operations)
    tickets.push_back(communicator.start(operation));
  for (const comm::Ticket ticket : tickets) communicator.wait(ticket);

  const auto require = [&](size_t which, const std::vector<char>& wanted, Share part) {
    tensors[which].require(wanted, part, comm::describe(comm::signature_of(operations[which])));
  };
  const std::vector<char> reduced = of_all(type, count, size, how);
  require(0, reduced, {0, count});
  require(1, reduced, share_of(count, size, rank));
  for (int owner = 0; owner < size; ++owner)
    require(3, of_rank(type, count, owner), share_of(count, size, owner));
  require(4, of_rank(type, count, rank), {0, count});
  require(5, of_rank(type, count, before), {0, count});
  require(6, of_rank(type, count, operations[6].peer), {0, count});
}

void check_operations(comm::Communicator& communicator, cuda::Device* device, size_t largest) {
  check_order(communicator, device);
  int turn = 0;
  const size_t even = size_t{6} * communicator.size();
  for (int type = 0; type <= static_cast<int>(DataType::float64); ++type) {
    for (const size_t count : {size_t{0}, size_t{1}, even, size_t{1009}, largest}) {
      check_size(communicator, device, static_cast<DataType>(type), count,
                 static_cast<Reduction>(turn++ % 3));
    }
  }
}

void check_fusion(comm::Communicator& communicator, cuda::Device* device) {
  for (const std::optional<DataType> compression :
       {std::optional<DataType>(), {DataType::float16}, {DataType::bfloat16}}) {
    comm::Fusion fusion(
        {.bucket_bytes = 4096, .compression = compression, .scale = 2, .device = device});
    for (int step = 0; step < 2; ++step) {
      std::vector<Tensor> tensors;
      fusion.begin(communicator);
      for (const size_t count : {3, 0, 200, 200, 200, 200, 200, 7, 5000, 11}) {
        const DataType type = count == 7    ? DataType::int32
                              : count == 11 ? DataType::float64
                                            : DataType::float32;
        fusion.add(tensors.emplace_back(device, type, count + step, communicator.rank()).buffer());
      }
      fusion.finish();
      for (Tensor& tensor : tensors) {
        const auto [data, count, type, memory] = tensor.buffer();
        std::vector<char> wanted = of_all(type, count, communicator.size(), Reduction::sum);
        const Buffer sum{wanted.data(), count, type};
        if (cuda::is_real(type)) comm::convert(sum, sum, 2);
        tensor.require(wanted, {0, count}, "fusion");
      }
    }
  }
}

void check_over_2_gib(comm::Communicator& communicator) {
  constexpr size_t count = (size_t{1} << 31) + 12345;
  const int size = communicator.size();
  const int rank = communicator.rank();
  const Floats memory(divide_up(count, sizeof(float)));
  auto* const bytes = reinterpret_cast<uint8_t*>(memory.data());
  const auto after = [&](Verb verb, int peer, int own, Share part, int wanted) {
    if (own >= 0) std::memset(bytes, own, count);
    communicator.run({.verb = verb, .buffer = {bytes, count}, .peer = peer});
    if (bytes[part.first] != wanted ||
        std::memcmp(bytes + part.first, bytes + part.first + 1, part.count - 1) != 0) {
      throw Error("wrong values after a {} of over 2 GiB", comm::name_of(verb));
    }
  };
  after(Verb::allreduce, 0, rank + 1, {0, count}, size * (size + 1) / 2);
  after(Verb::reduce_scatter, 0, 3, share_of(count, size, rank), 3 * size);
  after(Verb::allgather, 0, -1, {0, count}, 3 * size);
  after(Verb::broadcast, size - 1, rank, {0, count}, size - 1);
  if (size > 1 && rank < 2)
    after(rank == 0 ? Verb::send : Verb::receive, 1 - rank, 9 + rank, {0, count}, 9);
}

std::string provoke_disagreement(comm::Communicator& communicator, int way) {
  // Unfinished operations may use it for as long as the communicator lasts.
  static thread_local std::vector<float> values(50'000);
  comm::Operation operation{.verb = way == 5 ? Verb::broadcast : Verb::allreduce,
                            .buffer = Buffer::of(std::span(values).first(100)),
                            .timeout = 60s};
  if (communicator.rank() == communicator.size() - 1) {
    if (way == 0) operation.buffer.count = values.size();
    if (way == 1) operation.buffer.count = 0;
    if (way == 2) operation.buffer.type = DataType::int32;
    if (way == 3) operation.reduction = Reduction::max;
    if (way == 4) operation.verb = Verb::broadcast;
    if (way == 5) operation.peer = 1;
  }
  try {
    communicator.run(operation);
    // A rank may have had its part of a broadcast before anyone noticed.
    communicator.run({.verb = Verb::barrier, .timeout = 60s});
  } catch (const comm::Disagreement& disagreement) {
    return disagreement.what();
  }
  return "no error";
}

}  // namespace sgang::test
