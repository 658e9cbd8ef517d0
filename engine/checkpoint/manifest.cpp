#include "engine/checkpoint/manifest.h"

#include <xxhash.h>

#include <array>

#include "base/json.h"
#include "base/text.h"

namespace sgang::checkpoint {

SGANG_JSON_FIELDS(Progress, step, epoch, offset, updates, loss_scale, skipped, steady, overflows)
SGANG_JSON_FIELDS(Tensor, name, shape)
SGANG_JSON_FIELDS(Frozen, tensor, type, bytes, fingerprint, file, offset, hex)
SGANG_JSON_FIELDS(Shard, bytes, checksum)
SGANG_JSON_FIELDS(Part, file, bytes, checksum)
SGANG_JSON_FIELDS(Manifest, created_ms, progress, settings, tensors, shards, files, frozen, aliases,
                  parts)

namespace {

// The file is one JSON object whose first line holds the checksum of all the rest. That is checked
// before the version, so that damage is never taken for a later format.
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"xxh3\": \"{:016x}\",", XXH3_64bits(rest.data(), rest.size()));
}

}  // namespace

std::string Id::name() const {
  constexpr std::array suffixes{".in-step", ".early", ""};
  return fmt::format("step-{:09}.i{}.g{}{}", step, incarnation, generation,
                     suffixes.at(static_cast<size_t>(phase)));
}

std::optional<Id> Id::parse(std::string_view name) {
  const std::vector<std::string> parts = split(name, '.');
  if (parts.size() < 3) return std::nullopt;
  const auto after = [](std::string_view part, size_t prefix) {
    return to_number<uint64_t>(part.substr(std::min(prefix, part.size()))).value_or(0);
  };
  for (const Phase phase : {Phase::regular, Phase::after_step, Phase::in_step}) {
    const Id id{after(parts[1], 1), after(parts[2], 1), after(parts[0], 5), phase};
    if (id.name() == name) return id;
  }
  return std::nullopt;
}

uint64_t Tensor::count() const {
  uint64_t product = 1;
  for (const uint64_t extent : shape) {
    if (__builtin_mul_overflow(product, extent, &product)) throw Damaged("{} is too large", name);
  }
  return product;
}

std::string Shard::file_name(size_t index) { return fmt::format("shard-{:05}.safetensors", index); }

std::vector<Tensor> Manifest::all_tensors() const {
  std::vector<Tensor> all = tensors;
  for (const Frozen& each : frozen) all.push_back(each.tensor);
  return all;
}

std::string encode_manifest(const Manifest& manifest) {
  const bool plain = manifest.frozen.empty() && manifest.aliases.empty() &&
                     !manifest.files.contains(export_plan_file);
  Json json{{"version", !manifest.parts.empty() ? 3 : plain ? 1 : 2}};
  json.update(Json(manifest));
  if (manifest.parts.empty()) json.erase("parts");
  const std::string rest = dump_json(json, 1).substr(1) + '\n';
  return first_line(rest) + rest;
}

Manifest decode_manifest(std::string_view text) {
  const size_t end = std::min(text.find('\n'), text.size());
  if (text.substr(0, end) != first_line(text.substr(end))) {
    throw Damaged("the manifest does not match its checksum");
  }
  int version = 0;
  try {
    const Json json = parse_json(text);
    version = json.at("version").get<int>();
    if (version <= format_version) return json.get<Manifest>();
  } catch (const std::exception& error) {
    throw Damaged("the manifest is malformed: {}", error.what());
  }
  throw InputError("the checkpoint has format {}, and this sgang reads up to {}: upgrade sgang",
                   version, format_version);
}

}  // namespace sgang::checkpoint
