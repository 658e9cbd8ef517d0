#pragma once

#include "engine/capi/group.h"
#include "engine/checkpoint/shard.h"

namespace sgang::capi {

// A program's state as a checkpoint has it: named tensors of float32, one after another. The note
// is one more, with a byte in each value.
class State {
 public:
  explicit State(Group& group) : group_(group) {}

  // From the program. Only the gathering reads the values.
  void describe(std::vector<checkpoint::Tensor> tensors = {});
  void put(checkpoint::Tensor tensor, const sgang_buffer* values) {
    add(std::move(tensor), group_.buffer(values));
  }
  void put_note(std::string_view note);
  void gather_all();
  // Copies part `index` of `parts`. The parts of states with one layout() fit together, in whatever
  // order their tensors were put. The note, whose length may differ, is all in the first.
  std::vector<checkpoint::Slice> gather_share(size_t parts, size_t index);
  uint64_t layout() const;

  // To the program: room for all that describe() was given, to be filled before get().
  std::vector<checkpoint::Slice> make_room();
  std::span<const float> get(std::string_view name) const;
  const std::string& note() const;

  const std::vector<checkpoint::Tensor>& tensors() const { return tensors_; }
  // After gather_all() or make_room().
  comm::Buffer all() const { return comm::Buffer::of(values_.span().first(total())); }
  void release() { values_ = {}; }

 private:
  void add(checkpoint::Tensor tensor, const comm::Buffer& values);
  size_t total() const;
  void copy_in(std::span<float> into, const comm::Buffer& from);

  Group& group_;
  std::vector<checkpoint::Tensor> tensors_;
  std::vector<comm::Buffer> sources_;
  std::map<std::string, Share, std::less<>> places_;
  std::vector<float> note_values_;
  mutable std::string note_;
  Floats values_;
};

}  // namespace sgang::capi
