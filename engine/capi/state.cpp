#include "engine/capi/state.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::capi {
namespace {

constexpr std::string_view note_name = "sgang/note";

}  // namespace

void State::describe(std::vector<checkpoint::Tensor> tensors) {
  tensors_ = std::move(tensors);
  sources_.clear();
  places_.clear();
  size_t at = 0;
  for (const checkpoint::Tensor& tensor : tensors_)
    places_[tensor.name] = {std::exchange(at, at + tensor.count()), tensor.count()};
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
  // The first two are safetensors' own.
  if (tensor.name == "__metadata__" || tensor.name == "format" || !is_utf8(tensor.name))
    throw InputError("{} cannot name a tensor", name);
  if (!places_.emplace(tensor.name, Share{total(), values.count}).second)
    throw InputError("the state has two tensors named {}", name);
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
  values_.reserve(total());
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
