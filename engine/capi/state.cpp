#include "engine/capi/state.h"

#include <algorithm>

#include "base/text.h"
#include "engine/checkpoint/frozen.h"

namespace sgang::capi {
namespace {

constexpr std::string_view note_name = "sgang/note";
// Each frozen tensor starts on such a boundary, which suits any type.
constexpr size_t line_floats = 16;

}  // namespace

void State::describe(const checkpoint::Manifest& listing) {
  tensors_ = listing.tensors;
  sources_.clear();
  places_.clear();
  size_t at = 0;
  for (const checkpoint::Tensor& tensor : tensors_)
    places_[tensor.name] = {std::exchange(at, at + tensor.count()), tensor.count()};
  frozen_.clear();
  frozen_sources_.clear();
  frozen_places_.clear();
  aliases_.clear();
  frozen_room_ = 0;
  for (const checkpoint::Frozen& tensor : listing.frozen) add_frozen(tensor);
}

void State::add_frozen(checkpoint::Frozen tensor) {
  // The first line is room to round up the end of the other tensors.
  frozen_room_ = std::max(frozen_room_, line_floats);
  frozen_places_[tensor.tensor.name] = {(frozen_room_ - line_floats) * sizeof(float), tensor.bytes};
  frozen_room_ += divide_up(tensor.bytes, line_floats * sizeof(float)) * line_floats;
  frozen_.push_back(std::move(tensor));
}

void State::require_new_name(const std::string& name) const {
  // The first two are safetensors' own.
  if (name == "__metadata__" || name == "format" || !is_utf8(name))
    throw InputError("{} cannot name a tensor", quote(name));
  if (places_.contains(name) || frozen_places_.contains(name) || aliases_.contains(name))
    throw InputError("the state has two tensors named {}", quote(name));
}

void State::put_frozen(checkpoint::Tensor tensor, const std::string& type,
                       const sgang_buffer* content) {
  const comm::Buffer source = group_.buffer(content);
  require_new_name(tensor.name);
  if (!is_utf8(type)) throw InputError("{} cannot name a type", quote(type));
  if (const size_t each = checkpoint::size_of_type(type);
      each != 0 && (source.bytes() % each != 0 || source.bytes() / each != tensor.count())) {
    throw InputError("the tensor {} has {} bytes, and a shape for {} values of {}",
                     quote(tensor.name), source.bytes(), tensor.count(), type);
  }
  add_frozen({.tensor = std::move(tensor), .type = type, .bytes = source.bytes()});
  frozen_sources_.push_back(source);
}

void State::put_alias(const std::string& name, const std::string& first) {
  require_new_name(name);
  if (!places_.contains(first) && !frozen_places_.contains(first))
    throw InputError("{} is tied to {}, which has not been put", quote(name), quote(first));
  aliases_[name] = first;
}

std::string_view State::read_frozen(size_t index, std::string& staging) {
  const comm::Buffer& source = frozen_sources_.at(index);
  if (source.bytes() == 0) return "";
  if (source.memory == comm::Memory::host)
    return {static_cast<const char*>(source.data), source.bytes()};
  staging.resize(source.bytes());
  group_.device().copy(staging.data(), source.data, source.bytes(), nullptr);
  group_.device().synchronize(nullptr);
  return staging;
}

std::span<char> State::frozen(std::string_view name) const {
  const auto found = frozen_places_.find(name);
  if (found == frozen_places_.end() || values_.size() < total() + frozen_room_)
    throw InputError("the state has no frozen tensor {} to load", quote(name));
  float* const first = values_.data() + divide_up(total(), line_floats) * line_floats;
  return {reinterpret_cast<char*>(first) + found->second.first, found->second.count};
}

size_t State::total() const {
  if (tensors_.empty()) return 0;
  const Share last = places_.at(tensors_.back().name);
  return last.first + last.count;
}

void State::add(checkpoint::Tensor tensor, const comm::Buffer& values) {
  const std::string name = quote(tensor.name);
  if (!cuda::is_real(values.type) || values.type == comm::DataType::float64)
    throw InputError("the tensor {} must be float32, float16 or bfloat16", name);
  if (tensor.count() != values.count)
    throw InputError("the tensor {} has {} values, and a shape for {}", name, values.count,
                     tensor.count());
  require_new_name(tensor.name);
  places_.emplace(tensor.name, Share{total(), values.count});
  tensors_.push_back(std::move(tensor));
  sources_.push_back(values);
}

void State::put_note(std::string_view note) {
  if (places_.contains(note_name)) throw InputError("the state has two notes");
  note_values_.resize(note.size());
  std::ranges::transform(note, note_values_.begin(), [](unsigned char byte) { return byte; });
  add({std::string(note_name), {note.size()}}, comm::Buffer::of(std::span(note_values_)));
}

void State::copy_in(std::span<float> into, const comm::Buffer& from) {
  if (into.empty()) return;
  const comm::Buffer to = comm::Buffer::of(into);
  if (from.memory == comm::Memory::host) return comm::convert(to, from, 1);
  std::vector<char> narrow(from.type == to.type ? 0 : from.bytes());
  group_.device().copy(narrow.empty() ? to.data : narrow.data(), from.data, from.bytes(), nullptr);
  group_.device().synchronize(nullptr);
  if (!narrow.empty()) comm::convert(to, {narrow.data(), from.count, from.type}, 1);
}

void State::gather_all() {
  const std::vector<checkpoint::Slice> slices = make_room();
  for (size_t i = 0; i < slices.size(); ++i) copy_in(slices[i].values, sources_[i]);
  std::string staging;
  for (size_t i = 0; i < frozen_.size(); ++i)
    std::ranges::copy(read_frozen(i, staging), frozen(frozen_[i].tensor.name).begin());
}

std::vector<checkpoint::Slice> State::gather_share(size_t parts, size_t index) {
  std::map<std::string_view, size_t> by_name;
  for (size_t i = 0; i < tensors_.size(); ++i) by_name[tensors_[i].name] = i;
  const auto note = by_name.extract(note_name);
  const size_t note_count = note ? sources_[note.mapped()].count : 0;
  const Share mine = share_of(total() - note_count, parts, index);
  values_.reserve(mine.count + note_count);

  std::vector<checkpoint::Slice> slices;
  size_t used = 0;
  const auto take = [&](size_t i, size_t first, size_t count) {
    slices.push_back({tensors_[i], first, values_.span().subspan(used, count)});
    copy_in(slices.back().values, sources_[i].part(first, count));
    used += count;
  };
  size_t at = 0;
  for (const auto& [name, i] : by_name) {
    const size_t first = std::max(at, mine.first);
    const size_t end = std::min(at + sources_[i].count, mine.first + mine.count);
    if (first < end) take(i, first - at, end - first);
    at += sources_[i].count;
  }
  if (index == 0 && note_count > 0) take(note.mapped(), 0, note_count);
  return slices;
}

uint64_t State::layout() const {
  std::string text;
  for (const auto& [name, place] : places_) {
    if (name != note_name) text += fmt::format("{}:{},", name, place.count);
  }
  return std::hash<std::string>{}(text);
}

std::vector<checkpoint::Slice> State::make_room() {
  values_.reserve(total() + frozen_room_);
  std::vector<checkpoint::Slice> slices;
  for (const checkpoint::Tensor& tensor : tensors_) {
    const Share place = places_.at(tensor.name);
    slices.push_back({tensor, 0, values_.span().subspan(place.first, place.count)});
  }
  return slices;
}

std::span<const float> State::get(std::string_view name) const {
  const auto found = places_.find(name);
  if (found == places_.end() || !sources_.empty())
    throw InputError("the state has no tensor {} to load", quote(name));
  return values_.span().subspan(found->second.first, found->second.count);
}

const std::string& State::note() const {
  note_.clear();
  if (!places_.contains(note_name)) return note_;
  for (const float byte : get(note_name)) note_ += static_cast<char>(static_cast<int>(byte));
  return note_;
}

}  // namespace sgang::capi
