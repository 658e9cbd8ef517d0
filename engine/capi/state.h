#pragma once

#include "engine/capi/group.h"
#include "engine/checkpoint/shard.h"

namespace sgang::capi {

// A program's state as a checkpoint has it: named tensors of float32, one after another. The note
// is one more, with a byte in each value. Frozen tensors follow them, as they are.
class State {
 public:
  explicit State(Group& group) : group_(group) {}

  // From the program. Only the gathering reads the values.
  void describe(const checkpoint::Manifest& listing = {});
  void put(checkpoint::Tensor tensor, const sgang_buffer* values) {
    add(std::move(tensor), group_.buffer(values));
  }
  void put_frozen(checkpoint::Tensor tensor, const std::string& type, const sgang_buffer* content);
  void put_alias(const std::string& name, const std::string& first);
  void put_note(std::string_view note);
  void gather_all();
  // Copies part `index` of `parts`. The parts of states with one layout() fit together, in whatever
  // order their tensors were put. The note, whose length may differ, is all in the first.
  std::vector<checkpoint::Slice> gather_share(size_t parts, size_t index);
  uint64_t layout() const;
  // The program's own memory, or for a GPU's a copy in `staging`.
  std::string_view read_frozen(size_t index, std::string& staging);

  // To the program: room for all that describe() was given, to be filled before get().
  std::vector<checkpoint::Slice> make_room();
  std::span<const float> get(std::string_view name) const;
  std::span<char> frozen(std::string_view name) const;
  const std::string& note() const;

  const std::vector<checkpoint::Tensor>& tensors() const { return tensors_; }
  const std::vector<checkpoint::Frozen>& frozen() const { return frozen_; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  checkpoint::Manifest listing() const { return {.tensors = tensors_, .frozen = frozen_}; }
  // After gather_all() or make_room().
  comm::Buffer all() const {
    return comm::Buffer::of(values_.span().first(total() + frozen_room_));
  }
  void release() { values_ = {}; }

 private:
  void add(checkpoint::Tensor tensor, const comm::Buffer& values);
  void require_new_name(const std::string& name) const;
  void add_frozen(checkpoint::Frozen tensor);
  size_t total() const;
  void copy_in(std::span<float> into, const comm::Buffer& from);

  Group& group_;
  std::vector<checkpoint::Tensor> tensors_;
  std::vector<comm::Buffer> sources_;
  std::map<std::string, Share, std::less<>> places_;
  std::vector<checkpoint::Frozen> frozen_;
  std::vector<comm::Buffer> frozen_sources_;
  std::map<std::string, Share, std::less<>> frozen_places_;  // in bytes, from the first one's
  size_t frozen_room_ = 0;                                   // in floats
  std::map<std::string, std::string> aliases_;
  std::vector<float> note_values_;
  mutable std::string note_;
  Floats values_;
};

}  // namespace sgang::capi
