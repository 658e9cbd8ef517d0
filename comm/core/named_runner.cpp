#include "comm/core/named_runner.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>

namespace sgang::comm {
namespace {

// To copy a larger tensor would cost more than an operation of its own.
constexpr size_t largest_packed_on_host = size_t{128} << 10;
constexpr size_t largest_packed_on_device = size_t{4} << 20;
constexpr size_t packed_per_bucket = 8;

// Rounds toward zero.
template <typename T>
void scale_integers(std::span<T> values, double factor, size_t divisor) {
  using Limits = std::numeric_limits<T>;
  const double scale = factor / static_cast<double>(divisor);
  for (T& value : values) {
    if (factor == 1) {
      value = static_cast<T>(static_cast<int64_t>(value) / static_cast<int64_t>(divisor));
      continue;
    }
    const double scaled = static_cast<double>(value) * scale;
    value = scaled >= static_cast<double>(Limits::max())   ? Limits::max()
            : scaled <= static_cast<double>(Limits::min()) ? Limits::min()
                                                           : static_cast<T>(scaled);
  }
}

Subgroup::Parts cut_into_rows(const Buffer& buffer, std::span<const uint64_t> rows,
                              size_t row_count) {
  Subgroup::Parts parts;
  size_t first = 0;
  for (const uint64_t each : rows) {
    parts.push_back(buffer.part(first, each * row_count));
    first += each * row_count;
  }
  return parts;
}

}  // namespace

void* NamedRunner::stream() {
  if (device_ != nullptr && !stream_) stream_ = device_->make_stream();
  return stream_.get();
}

void* NamedRunner::room(Areas& areas, size_t bytes, Memory memory) {
  Area& area = areas[static_cast<size_t>(memory)];
  if (area.bytes < bytes)
    area = {allocate(memory == Memory::device ? device_ : nullptr, bytes), bytes};
  return area.memory.get();
}

cuda::Memory NamedRunner::allocate_result(size_t bytes, Memory memory) {
  if (bytes == 0) return nullptr;
  if (memory == Memory::host) return allocate_zeros(bytes);
  const auto is_free = [](const Area& area) { return area.memory.use_count() == 1; };
  for (const Area& area : device_results_) {
    if (is_free(area) && area.bytes >= bytes) return area.memory;
  }
  std::erase_if(device_results_, is_free);
  device_results_.push_back({device_->allocate(bytes), bytes});
  return device_results_.back().memory;
}

void NamedRunner::copy(const Buffer& to, const void* from) {
  if (to.count == 0) return;
  if (to.memory == Memory::host) return void(std::memcpy(to.data, from, to.bytes()));
  device_->copy(to.data, from, to.bytes(), stream());
}

void NamedRunner::scale(const Buffer& buffer, double factor, size_t divisor) {
  const double both = factor / static_cast<double>(divisor);
  if (both == 1 || buffer.count == 0) return;
  if (buffer.memory == Memory::device) {
    return device_->convert(buffer.data, buffer.type, buffer.data, buffer.type, buffer.count, both,
                            stream());
  }
  cuda::with_type(buffer.type, [&]<typename T>(T) {
    if constexpr (std::is_integral_v<T>) {
      scale_integers(std::span(static_cast<T*>(buffer.data), buffer.count), factor, divisor);
    } else {
      convert(buffer, buffer, both);
    }
  });
}

void NamedRunner::scale_result(const Buffer& buffer, const NamedRequest& request, size_t members) {
  scale(buffer, request.postscale, request.combine == Combine::average ? members : 1);
}

std::shared_ptr<NamedOperation> NamedRunner::stand_in(NamedRequest request) {
  auto operation = std::make_shared<NamedOperation>();
  for (const TensorSpec& tensor : request.tensors) {
    const size_t bytes = tensor.count() * size_of(tensor.type);
    cuda::Memory zeros = allocate_result(bytes, Memory::host);
    if (tensor.memory == Memory::device) {
      if (device_ == nullptr)
        throw Error("{} is on GPUs, and this rank has none", request.key.name);
      device_->activate();
      operation->memory.push_back(zeros);
      zeros = allocate_result(bytes, Memory::device);
      copy({zeros.get(), bytes, DataType::byte, Memory::device}, operation->memory.back().get());
    }
    operation->data.push_back(zeros.get());
    operation->memory.push_back(std::move(zeros));
  }
  operation->request = std::move(request);
  return operation;
}

// A set's operations run together, at the place of its first, which all its members see alike.
void NamedRunner::run(std::span<const std::shared_ptr<NamedOperation>> batch) {
  if (device_ != nullptr) device_->activate();
  std::vector<std::vector<NamedOperation*>> sets;
  for (const auto& operation : batch) {
    const auto set = std::ranges::find_if(sets, [&](const auto& others) {
      return others[0]->request.key.ranks == operation->request.key.ranks;
    });
    (set == sets.end() ? sets.emplace_back() : *set).push_back(operation.get());
    if (operation->ready) device_->hold(stream(), operation->ready);
  }
  for (const auto& operations : sets) {
    Subgroup members(communicator_, operations[0]->request.key, device_, stream(),
                     [this](size_t bytes, Memory memory) { return room(arrived_, bytes, memory); });
    run_among(members, operations);
  }
  if (device_ != nullptr) device_->synchronize(stream());
}

void NamedRunner::run_among(Subgroup& members, const std::vector<NamedOperation*>& operations) {
  struct Bucket {
    std::vector<Summand> summands;
    size_t bytes = 0;
  };
  std::map<std::tuple<DataType, Memory, Combine>, Bucket> buckets;
  for (NamedOperation* const operation : operations) {
    const NamedRequest& request = operation->request;
    // Matching has made the ranks wait for each other. This also keeps the coordinator from leaving
    // before its word has arrived, and puts the barrier behind ordered collectives.
    if (request.tensors.empty() && request.key.ranks.empty() && members.size() > 1)
      communicator_.run({.verb = Verb::barrier});
    for (size_t index = 0; index < request.tensors.size(); ++index) {
      const Buffer buffer = operation->buffer(index);
      const size_t largest =
          buffer.memory == Memory::host ? largest_packed_on_host : largest_packed_on_device;
      if (request.collective != Collective::allreduce || buffer.bytes() > largest) {
        run_tensor(members, *operation, index);
        continue;
      }
      Bucket& bucket = buckets[{buffer.type, buffer.memory, request.combine}];
      bucket.summands.push_back({buffer, &request});
      bucket.bytes += buffer.bytes();
      if (bucket.bytes >= packed_per_bucket * largest)
        allreduce_together(members, std::exchange(bucket, {}).summands);
    }
  }
  for (const auto& [kind, bucket] : buckets) {
    if (!bucket.summands.empty()) allreduce_together(members, bucket.summands);
  }
}

void NamedRunner::allreduce_together(Subgroup& members, std::span<const Summand> summands) {
  const bool packs = summands.size() > 1;
  Buffer all = summands[0].buffer;
  if (packs) {
    for (const Summand& summand : summands.subspan(1)) all.count += summand.buffer.count;
    all.data = room(packed_, all.bytes(), all.memory);
  }
  const auto for_each_part = [&](const auto& work) {
    size_t first = 0;
    for (const auto& [buffer, request] : summands) {
      work(all.part(first, buffer.count), buffer, *request);
      first += buffer.count;
    }
  };
  for_each_part([&](const Buffer& part, const Buffer& own, const NamedRequest& request) {
    if (packs) copy(part, own.data);
    scale(part, request.prescale);
  });
  members.allreduce(all, summands[0].request->combine);
  for_each_part([&](const Buffer& part, const Buffer& own, const NamedRequest& request) {
    scale_result(part, request, members.size());
    if (packs) copy(own, part.data);
  });
}

Subgroup::Parts NamedRunner::make_result(NamedOperation& operation, size_t index, size_t members) {
  const auto rows = std::span(operation.match.rows).subspan(index * members, members);
  const size_t row_count = operation.request.tensors[index].row_count();
  Buffer result = operation.buffer(index);
  result.count = std::reduce(rows.begin(), rows.end()) * row_count;
  result.data = operation.memory.emplace_back(allocate_result(result.bytes(), result.memory)).get();
  operation.results.push_back(result);
  return cut_into_rows(result, rows, row_count);
}

void NamedRunner::run_tensor(Subgroup& members, NamedOperation& operation, size_t index) {
  const NamedRequest& request = operation.request;
  const Buffer own = operation.buffer(index);
  const size_t row_count = request.tensors[index].row_count();
  if (request.collective == Collective::allreduce) {
    allreduce_together(members, std::array{Summand{own, &request}});
  } else if (request.collective == Collective::broadcast) {
    members.broadcast(own, request.root);
  } else if (request.collective == Collective::reduce_scatter) {
    const Subgroup::Parts parts = members.even_parts(own, row_count);
    scale(own, request.prescale);
    members.reduce_scatter(parts, request.combine);
    scale_result(parts[members.place()], request, members.size());
  } else if (request.collective == Collective::allgather) {
    const Subgroup::Parts parts = make_result(operation, index, members.size());
    copy(parts[members.place()], own.data);
    members.allgather(parts);
  } else {
    const Subgroup::Parts incoming = make_result(operation, index, members.size());
    const Subgroup::Parts outgoing = cut_into_rows(own, request.splits, row_count);
    copy(incoming[members.place()], outgoing[members.place()].data);
    members.alltoall(outgoing, incoming);
  }
}

}  // namespace sgang::comm
