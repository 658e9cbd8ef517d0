#include "engine/checkpoint/export.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/rescued_weights.h"

namespace sgang::checkpoint {
namespace {

// Each name in a file of weights, with the model's name for that tensor.
using Names = std::vector<std::pair<std::string, std::string>>;

// Written by the program, which has the model's library at hand.
struct Plan {
  std::string refusal;                                              // why no folder can be right
  std::map<std::string, std::map<std::string, std::string>> files;  // Names, by file
  // The model's other tensors. One with fingerprints is expected from elsewhere, as an adapter's
  // base is. If it has none of them any more, every file gets it, with `prefix` before its name.
  std::map<std::string, std::vector<std::string>> left_out;
  std::string prefix;
};
SGANG_JSON_FIELDS(Plan, refusal, files, left_out, prefix)

std::string_view bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f;
  const int fraction = bits & 0x3ff;
  float size = fraction == 0 ? INFINITY : NAN;
  if (exponent == 0) size = std::ldexp(static_cast<float>(fraction), -24);
  if (exponent > 0 && exponent < 0x1f)
    size = std::bit_cast<float>((exponent + 127 - 15) << 23 | fraction << 13);
  return (bits & 0x8000) != 0 ? -size : size;
}

std::string widen(std::string_view halves, bool bfloat) {
  std::string wide(2 * halves.size(), '\0');
  for (size_t at = 0; at < halves.size(); at += sizeof(uint16_t)) {
    uint16_t bits = 0;
    std::memcpy(&bits, &halves[at], sizeof bits);
    const float value = bfloat ? std::bit_cast<float>(uint32_t{bits} << 16) : from_float16(bits);
    std::memcpy(&wide[2 * at], &value, sizeof value);
  }
  return wide;
}

bool is_half(const std::string& type) { return type == "F16" || type == "BF16"; }

std::string as_exported(std::string bytes, const std::string& type) {
  return is_half(type) ? widen(bytes, type == "BF16") : std::move(bytes);
}

// The model's name for a stored tensor, less what torch.compile() puts into it.
std::string model_name(std::string_view stored) {
  std::vector<std::string> parts = split(stored.substr(weights_prefix.size()), '.');
  std::erase(parts, "_orig_mod");
  return join(parts, ".");
}

// A checkpoint's weights by the model's names. Frozen ones are read only when they are wanted.
class Weights {
 public:
  Weights(const fs::path& checkpoint, const Manifest& manifest) : reader_(checkpoint) {
    manifest.parts.empty() ? read_shards(checkpoint, manifest) : read_parts(checkpoint, manifest);
  }

  // What goes with them.
  const std::map<std::string, std::string>& files() const { return files_; }
  const std::vector<std::string>& names() const { return names_; }
  bool has(const std::string& name) const { return by_name_.contains(name); }
  Names own_names() const {
    Names all;
    for (const std::string& name : names_) all.emplace_back(name, name);
    return all;
  }

  std::string fingerprint_of(const std::string& name) const {
    const Weight& weight = *by_name_.at(name);
    if (weight.frozen) return weight.frozen->fingerprint;
    return fingerprint(bytes_of(weight.values));
  }

  // They last as long as this object.
  std::vector<Stored> read(const Names& names) {
    // The format has no padding, so the widest types come first, which aligns them all.
    std::multimap<size_t, Stored, std::greater<>> by_width;
    for (const auto& [name, source] : names) {
      const Stored entry = read(name, *by_name_.at(source));
      by_width.emplace(size_of_type(entry.type), entry);
    }
    std::vector<Stored> entries;
    entries.reserve(by_width.size());
    for (auto& [width, entry] : by_width) entries.push_back(std::move(entry));
    return entries;
  }

 private:
  struct Weight {
    Tensor tensor;
    std::vector<float> values;
    std::optional<Frozen> frozen;  // for any that is stored in its own type, as rescued ones are
    std::optional<std::string> content;  // of that, as it is exported
  };

  void read_shards(const fs::path& checkpoint, const Manifest& manifest) {
    // Before memory is set aside on the manifest's word.
    read_tensors(checkpoint, manifest, {});
    std::vector<Slice> slices;
    for (const Tensor& tensor : manifest.tensors) {
      Weight* const weight = add(tensor);
      if (weight == nullptr) continue;
      weight->values.resize(tensor.count());
      slices.push_back({.tensor = tensor, .values = weight->values});
    }
    read_tensors(checkpoint, manifest, slices);
    for (const Frozen& frozen : manifest.frozen) {
      if (Weight* const weight = add(frozen.tensor)) weight->frozen = frozen;
    }
    tie(manifest.aliases);
    // Which of them were frozen must not show in the bytes.
    if (!manifest.frozen.empty() || !manifest.aliases.empty()) std::ranges::sort(names_);
    files_ = manifest.files;
  }

  void read_parts(const fs::path& checkpoint, const Manifest& manifest) {
    RescuedWeights rescued = read_rescued_weights(checkpoint, manifest);
    for (auto& [tensor, type, bytes] : rescued.weights) {
      Weight& weight = *add(tensor);
      weight.frozen = {.type = type, .fingerprint = fingerprint(bytes)};
      weight.content = as_exported(std::move(bytes), type);
    }
    tie(rescued.aliases);
    std::ranges::sort(names_);
    files_ = std::move(rescued.files);
  }

  void tie(const std::map<std::string, std::string>& aliases) {
    for (const auto& [alias, first] : aliases) {
      if (!alias.starts_with(weights_prefix) || !first.starts_with(weights_prefix)) continue;
      const auto found = by_name_.find(model_name(first));
      if (found == by_name_.end()) throw Damaged("{} is tied to no tensor", quote(alias));
      if (by_name_.emplace(model_name(alias), found->second).second)
        names_.push_back(model_name(alias));
    }
  }

  Weight* add(const Tensor& tensor) {
    if (!tensor.name.starts_with(weights_prefix)) return nullptr;
    const std::string& name = names_.emplace_back(model_name(tensor.name));
    const auto [place, fresh] = by_name_.emplace(name, std::make_shared<Weight>(Weight{tensor}));
    if (!fresh) throw InputError("two of the checkpoint's weights would be named {}", quote(name));
    return place->second.get();
  }

  Stored read(const std::string& name, Weight& weight) {
    const Tensor tensor{name, weight.tensor.shape};
    if (!weight.frozen) return {tensor, "F32", bytes_of(weight.values), std::nullopt};
    const std::string& type = weight.frozen->type;
    if (size_of_type(type) == 0)
      throw InputError("cannot export {}: safetensors has no type {}", quote(name), type);
    if (!weight.content)
      weight.content = as_exported(std::string(reader_.read(*weight.frozen)), type);
    return {tensor, is_half(type) ? "F32" : type, *weight.content, std::nullopt};
  }

  FrozenReader reader_;
  std::map<std::string, std::string> files_;
  std::vector<std::string> names_;
  std::map<std::string, std::shared_ptr<Weight>> by_name_;
};

[[noreturn]] void refuse(const std::string& reason) {
  throw InputError(
      "cannot export a folder that loads as the trained model: {}. For the tensors of its "
      "state_dict(), export to a name that ends in .safetensors",
      reason);
}

// Format 1 has no plan, and holds the base's config.json beside a PEFT model's own names.
void refuse_adapter_without_plan(const Weights& weights) {
  const auto of_peft = [](const std::string& name) {
    return name.starts_with("base_model.") || name.starts_with("prompt_encoder.") ||
           name.find(".base_layer.") != std::string::npos;
  };
  if (weights.files().contains("config.json") && std::ranges::any_of(weights.names(), of_peft))
    refuse(
        "the checkpoint lacks the settings of its PEFT adapter, which later ones of the job have");
}

std::map<std::string, Names> arrange(const Weights& weights) {
  Plan plan;
  if (const auto text = weights.files().find(export_plan_file); text != weights.files().end()) {
    try {
      plan = parse_json(text->second).get<Plan>();
    } catch (const std::exception& error) {
      throw InputError("the checkpoint's {} is malformed: {}", export_plan_file, error.what());
    }
  } else {
    refuse_adapter_without_plan(weights);
  }
  if (!plan.refusal.empty()) refuse(plan.refusal);
  if (plan.files.empty()) return {{"model.safetensors", weights.own_names()}};

  std::map<std::string, Names> files;
  std::set<std::string> used;
  for (const auto& [file, names] : plan.files) {
    files[file].assign(names.begin(), names.end());
    for (const auto& [name, source] : names) {
      if (!weights.has(source)) refuse(fmt::format("it lost {} after the run began", source));
      used.insert(source);
    }
  }
  for (const std::string& name : weights.names()) {
    if (used.contains(name)) continue;
    const auto expected = plan.left_out.find(name);
    if (expected == plan.left_out.end())
      refuse(fmt::format("it gained {} after the run began", name));
    const std::vector<std::string>& prints = expected->second;
    if (prints.empty() || std::ranges::count(prints, weights.fingerprint_of(name)) > 0) continue;
    for (auto& [file, names] : files) names.emplace_back(plan.prefix + name, name);
  }
  return files;
}

// An earlier export may be replaced, and nothing else.
void require_replaceable(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored) || file.extension() == ".safetensors") return;
  const std::string start = read_file(file, sizeof(uint64_t) + 1);
  if (start.empty() || (start.size() > sizeof(uint64_t) && start.ends_with(std::string("\0{", 2))))
    return;
  throw InputError("{} exists, and is no earlier export; give another name", file.native());
}

}  // namespace

bool is_export_name(const std::string& name) {
  return std::ranges::none_of(
             split(name, '/'),
             [](const std::string& part) { return part.empty() || part == "." || part == ".."; }) &&
         !name.empty();
}

bool export_weights(const fs::path& checkpoint, const Manifest& manifest, const fs::path& out) {
  require_replaceable(out);
  Weights weights(checkpoint, manifest);
  write_safetensors(out, weights.read(weights.own_names()));
  return weights.files().size() > weights.files().count(export_plan_file);
}

void export_folder(const fs::path& checkpoint, const Manifest& manifest, const fs::path& out) {
  Weights weights(checkpoint, manifest);
  const auto path_of = [&](const std::string& name) {
    if (!is_export_name(name)) throw Damaged("{} is no name for a file", quote(name));
    return out / name;
  };
  std::map<fs::path, std::vector<Stored>> tensors;
  for (const auto& [file, names] : arrange(weights)) tensors[path_of(file)] = weights.read(names);
  std::map<fs::path, std::string_view> texts;
  for (const auto& [name, text] : weights.files()) {
    if (name != export_plan_file) texts[path_of(name)] = text;
  }

  const bool used =
      std::ranges::any_of(tensors, [](const auto& one) { return fs::exists(one.first); });
  for (const auto& [path, text] : texts) {
    if (!used && fs::exists(path) && read_file(path) != text) require_replaceable(path);
  }
  for (const char* name : {"classes.txt", "adapter_config.json"}) {
    if (texts.contains(out / name) || !fs::exists(out / name)) continue;
    throw InputError(
        "{} is of another model, and would be loaded with this one; give another folder",
        (out / name).native());
  }

  for (const auto& [path, entries] : tensors) {
    make_directories(path.parent_path());
    write_safetensors(path, entries);
  }
  for (const auto& [path, text] : texts) {
    make_directories(path.parent_path());
    replace_file(path, text, Durability::synced);
  }
}

}  // namespace sgang::checkpoint
