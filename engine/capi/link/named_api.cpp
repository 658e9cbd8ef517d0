// The edge for operations that are matched by name.

#include <algorithm>
#include <cstring>

#include "engine/capi/link/edge.h"
#include "engine/capi/named.h"

using namespace sgang;
using namespace sgang::capi::edge;

struct sgang_named {
  comm::NamedCommunicator::Handle operation;
  uint64_t generation = 0;
};

namespace {

static_assert(SGANG_NAMED_ALLGATHER == static_cast<int>(comm::Collective::allgather) &&
              SGANG_NAMED_JOIN == static_cast<int>(comm::Collective::join) &&
              SGANG_MAX == static_cast<int>(comm::Combine::max) &&
              SGANG_NAMED_AVERAGE == static_cast<int>(comm::Combine::average));

template <typename T>
std::vector<T> array_of(const T* values, size_t count) {
  if (count == 0) return {};
  return {&given(values), values + count};
}

comm::TensorSpec spec_of(const sgang_named_tensor& tensor, const comm::Buffer& values) {
  comm::TensorSpec spec{values.type, values.memory, &given(tensor.label),
                        array_of(tensor.shape, tensor.dimensions)};
  if (spec.count() != values.count)
    throw InputError("a shape has {} values, and its buffer {}", spec.count(), values.count);
  return spec;
}

comm::NamedRequest request_of(const sgang_named_request& asked, int size) {
  if (asked.collective < 0 || asked.collective > SGANG_NAMED_JOIN)
    throw InputError("{} is not a collective", asked.collective);
  if (asked.reduction < 0 || asked.reduction > SGANG_NAMED_AVERAGE)
    throw InputError("{} is not a reduction", asked.reduction);
  const size_t members = asked.rank_count != 0 ? asked.rank_count : size;
  return {.key = {array_of(asked.ranks, asked.rank_count), asked.name != nullptr ? asked.name : ""},
          .collective = static_cast<comm::Collective>(asked.collective),
          .combine = static_cast<comm::Combine>(asked.reduction),
          .root = asked.collective == SGANG_NAMED_BROADCAST ? asked.root : 0,
          .prescale = asked.prescale,
          .postscale = asked.postscale,
          .splits = array_of(asked.splits, asked.collective == SGANG_NAMED_ALLTOALL ? members : 0)};
}

const comm::NamedOperation& succeeded(const sgang_named* named) {
  const comm::NamedOperation& operation = *given(named).operation;
  if (!operation.finished || operation.error) throw InputError("the operation has no result");
  return operation;
}

const comm::Buffer& result_of(const comm::NamedOperation& operation, uint32_t tensor) {
  if (tensor >= operation.results.size())
    throw InputError("the operation has collected no tensor {}", tensor);
  return operation.results[tensor];
}

}  // namespace

sgang_status sgang_named_connect(sgang_group* group) {
  return operating(group, [&] {
    if (group->may_be_training()) return;
    comm::NamedCommunicator& named = group->named();
    const auto barrier = named.submit({.collective = comm::Collective::barrier}, {});
    for (bool finished = false; !finished;) finished = named.await(*barrier, 1h);
    if (barrier->error) std::rethrow_exception(barrier->error);
  });
}

sgang_status sgang_named_start(sgang_group* group, const sgang_named_request* request,
                               sgang_named** operation) {
  return operating(group, [&] {
    given(operation) = nullptr;
    comm::NamedCommunicator& named = group->named();
    comm::NamedRequest parsed = request_of(given(request), named.size());
    std::vector<void*> data;
    for (const sgang_named_tensor& tensor : array_of(request->tensors, request->tensor_count)) {
      const comm::Buffer values = group->buffer(&tensor.values);
      parsed.tensors.push_back(spec_of(tensor, values));
      data.push_back(values.data);
    }
    group->throw_if_broken();
    auto started = std::make_unique<sgang_named>();
    started->generation = named.generation().number;
    started->operation = named.submit(std::move(parsed), std::move(data), request->stream);
    *operation = started.release();
    group->note_collective();
  });
}

sgang_status sgang_named_wait(sgang_group* group, sgang_named* operation, uint32_t milliseconds,
                              int32_t* finished) {
  return guarded([&] {
    const comm::NamedOperation& own = *given(operation).operation;
    const auto report = [&] {
      given(finished) = own.finished ? 1 : 0;
      if (*finished != 0 && own.error) std::rethrow_exception(own.error);
    };
    // What broke an earlier generation must not be held against this one.
    if (operation->generation != sgang_generation(&given(group))) return report();
    group->operate([&] {
      group->named().await(own, Duration(milliseconds));
      report();
    });
  });
}

void sgang_named_close(sgang_named* operation) { delete operation; }

sgang_status sgang_named_rows(const sgang_named* operation, uint32_t tensor, uint64_t* rows,
                              uint32_t count) {
  return guarded([&] {
    const comm::NamedOperation& own = succeeded(operation);
    result_of(own, tensor);
    const size_t members = own.match.rows.size() / own.results.size();
    if (count != members) throw InputError("the operation has {} ranks, not {}", members, count);
    std::copy_n(&own.match.rows[tensor * members], members, &given(rows));
  });
}

sgang_status sgang_named_result(sgang_group* group, const sgang_named* operation, uint32_t tensor,
                                const sgang_buffer* into, void* stream) {
  return guarded([&] {
    const comm::Buffer& result = result_of(succeeded(operation), tensor);
    const comm::Buffer target = given(group).buffer(into);
    if (target.bytes() != result.bytes() || target.memory != result.memory)
      throw InputError("the result needs {} bytes in its tensor's kind of memory", result.bytes());
    if (result.count == 0) return;
    if (result.memory == comm::Memory::host)
      return void(std::memcpy(target.data, result.data, result.bytes()));
    group->device().copy(target.data, result.data, result.bytes(), stream);
    group->device().synchronize(stream);
  });
}

sgang_status sgang_named_last_rank(const sgang_named* operation, int32_t* rank) {
  return guarded([&] { given(rank) = succeeded(operation).match.last_to_join; });
}

sgang_status sgang_named_shut_down(sgang_group* group) {
  return guarded([&] { given(group).named().shut_down(); });
}

sgang_status sgang_named_serve(sgang_group* group) {
  return guarded([&] { given(group).named().serve_the_rest(); });
}
