#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json_file.h"
#include "base/text.h"
#include "comm/core/buffer.h"
#include "engine/pretrained/pretrained.h"

namespace sgang::engine {
namespace {

// Anyone's safetensors file. A checkpoint's shards are stricter, and have a reader of their own.
class Weights {
 public:
  struct Stored {
    comm::DataType type;
    uint64_t start;
  };

  explicit Weights(const fs::path& folder) : path_(folder / "model.safetensors") {
    if (!fs::is_regular_file(path_)) {
      throw InputError(
          "{} has no model.safetensors; save the model as that one file with save_pretrained()",
          folder.native());
    }
    file_ = open_file(path_, O_RDONLY);
    size_ = fs::file_size(path_);
    uint64_t length = 0;
    read_at(0, &length, sizeof length);
    if (length > std::min<uint64_t>(size_, 100'000'000)) {
      throw InputError("{}: not a safetensors file; if it is a Git LFS pointer, fetch the real one",
                       path_.native());
    }
    std::string text(length, '\0');
    read_at(sizeof length, text.data(), length);
    data_ = sizeof length + length;
    try {
      header_ = read_json(std::move(text), "header");
    } catch (const Error& error) {
      throw InputError("{}: its header is damaged: {}", path_.native(), error.what());
    }
    for (const JsonNode& entry : header_.children) entries_[entry.key] = &entry;
  }

  // Nothing for a weight of the head that is not there.
  std::optional<Stored> find(const checkpoint::Tensor& tensor) const {
    const std::string name = tensor.name.substr(checkpoint::weights_prefix.size());
    for (const std::string& spelling : spellings_of(name)) {
      const auto entry = entries_.find(spelling);
      if (entry == entries_.end()) continue;
      try {
        return locate(*entry->second, tensor);
      } catch (const std::exception& error) {
        throw InputError("{}: {}: {}", path_.native(), spelling, error.what());
      }
    }
    if (name.starts_with("cls.")) return std::nullopt;
    throw InputError("{} has no tensor named {}", path_.native(), name);
  }

  void read(const Stored& stored, uint64_t first, std::span<float> into) const {
    const size_t width = comm::size_of(stored.type);
    std::vector<char> bytes(into.size() * width);
    read_at(stored.start + first * width, bytes.data(), bytes.size());
    comm::convert(comm::Buffer::of(into), {bytes.data(), into.size(), stored.type}, 1);
  }

 private:
  // The first models kept TensorFlow's names for a norm's two tensors. One that was saved without a
  // head has no prefix. Of two tied tensors, either may be the one that was kept.
  static std::vector<std::string> spellings_of(const std::string& name) {
    std::vector<std::string> names{name};
    for (const auto& [ours, theirs] :
         {std::pair("LayerNorm.weight", "LayerNorm.gamma"),
          {"LayerNorm.bias", "LayerNorm.beta"},
          {"cls.predictions.bias", "cls.predictions.decoder.bias"},
          {"bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"}}) {
      if (name.ends_with(ours)) names.push_back(name.substr(0, name.rfind(ours)) + theirs);
    }
    for (size_t i = 0, count = names.size(); i < count; ++i) {
      if (names[i].starts_with("bert.")) names.push_back(names[i].substr(5));
    }
    return names;
  }

  static const JsonNode& member(const JsonNode& entry, std::string_view key) {
    const JsonNode* const node = entry.find(key);
    if (node == nullptr) throw Error("it has no {}", key);
    return *node;
  }

  static std::vector<uint64_t> numbers_in(const JsonNode& list) {
    std::vector<uint64_t> numbers;
    for (const JsonNode& item : list.children) {
      const auto number = to_number<uint64_t>(item.text);
      if (!number) throw Error("its {} holds {}", list.key, quote(item.text));
      numbers.push_back(*number);
    }
    return numbers;
  }

  Stored locate(const JsonNode& entry, const checkpoint::Tensor& tensor) const {
    using enum comm::DataType;
    static const std::map<std::string, comm::DataType> types{
        {"F64", float64}, {"F32", float32}, {"F16", float16}, {"BF16", bfloat16}};
    const std::string& name = member(entry, "dtype").text;
    const auto type = types.find(name);
    if (type == types.end()) throw Error("its type is {}, not a floating one", quote(name));
    if (const auto shape = numbers_in(member(entry, "shape"));
        !std::ranges::equal(shape, tensor.shape)) {
      throw Error("its shape is [{}], and the model needs [{}]", fmt::join(shape, ","),
                  fmt::join(tensor.shape, ","));
    }
    const std::vector<uint64_t> offsets = numbers_in(member(entry, "data_offsets"));
    if (offsets.size() != 2) throw Error("its data_offsets are not two");
    const uint64_t begin = offsets[0];
    const uint64_t end = offsets[1];
    if (end < begin || end - begin != tensor.count() * comm::size_of(type->second)) {
      throw Error("its place does not fit its shape");
    }
    if (end > size_ - data_) throw Error("the file ends before it; fetch the file again");
    return {type->second, data_ + begin};
  }

  void read_at(uint64_t offset, void* into, size_t bytes) const {
    ::lseek(file_.get(), static_cast<off_t>(offset), SEEK_SET);
    if (read_fully(file_.get(), into, bytes, path_) != bytes) {
      throw InputError("{}: truncated; fetch the file again", path_.native());
    }
  }

  fs::path path_;
  Fd file_;
  uint64_t size_ = 0;
  uint64_t data_ = 0;
  JsonNode header_;
  std::map<std::string_view, const JsonNode*> entries_;
};

bool is_weight(const checkpoint::Tensor& tensor) {
  return tensor.name.starts_with(checkpoint::weights_prefix);
}

}  // namespace

void read_pretrained(const fs::path& folder, std::span<const checkpoint::Slice> slices) {
  const Weights weights(folder);
  for (const auto& [tensor, first, values] : slices) {
    if (!is_weight(tensor)) continue;
    if (const auto stored = weights.find(tensor)) weights.read(*stored, first, values);
  }
}

std::vector<std::string> check_pretrained(const fs::path& folder,
                                          const std::vector<checkpoint::Tensor>& tensors) {
  const Weights weights(folder);
  std::vector<std::string> missing;
  for (const checkpoint::Tensor& tensor : tensors) {
    if (is_weight(tensor) && !weights.find(tensor))
      missing.push_back(tensor.name.substr(checkpoint::weights_prefix.size()));
  }
  return missing;
}

}  // namespace sgang::engine
