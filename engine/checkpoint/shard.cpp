#include "engine/checkpoint/shard.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/checked_file.h"

namespace sgang::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// As text, since a Json object searches all of its keys to add one.
std::string make_header(std::span<const Stored> entries) {
  std::string metadata = R"("format":"pt")";
  std::string tensors;
  uint64_t at = 0;
  for (const auto& [tensor, type, bytes, first] : entries) {
    const std::string name = dump_json(tensor.name);
    if (first) metadata += fmt::format(R"(,{}:"{}")", name, *first);
    tensors += fmt::format(R"(,{}:{{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})", name,
                           dump_json(type), fmt::join(tensor.shape, ","), at, at + bytes.size());
    at += bytes.size();
  }
  std::string text = R"({"__metadata__":{)" + metadata + "}" + tensors + "}";
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return text;
}

struct Run {
  std::string tensor;
  uint64_t first = 0;
  uint64_t count = 0;
};

// The runs in the order stored. They must fill `data_bytes` exactly.
std::vector<Run> parse_header(std::string_view text, uint64_t data_bytes) {
  // Unlike Json, this finds a key without a search. The offsets give the order.
  const auto header = nlohmann::json::parse(text);
  const auto& metadata = header.at("__metadata__");
  std::multimap<std::array<uint64_t, 2>, std::string> by_offsets;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__")
      by_offsets.emplace(entry.at("data_offsets").get<std::array<uint64_t, 2>>(), name);
  }
  std::vector<Run> runs;
  uint64_t at = 0;
  for (const auto& [offsets, name] : by_offsets) {
    const auto [begin, end] = offsets;
    const auto first = to_number<uint64_t>(metadata.value(name, "0"));
    if (header.at(name).at("dtype") != "F32" || !first || begin != at || end < begin ||
        end % sizeof(float) != 0) {
      throw Error("bad entry {}", quote(name));
    }
    runs.push_back({name, *first, (end - begin) / sizeof(float)});
    at = end;
  }
  if (at != data_bytes) throw Error("its entries do not add up to its size");
  return runs;
}

}  // namespace

Shard write_safetensors(const fs::path& path, std::span<const Slice> slices) {
  std::vector<Stored> entries;
  for (const auto& [tensor, first, values] : slices) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    if (values.size() == tensor.count()) {
      entries.push_back({tensor, "F32", bytes, std::nullopt});
    } else {
      entries.push_back({{tensor.name, {values.size()}}, "F32", bytes, first});
    }
  }
  return write_safetensors(path, entries);
}

Shard write_safetensors(const fs::path& path, std::span<const Stored> entries) {
  AtomicFile file(path);
  Checksum checksum;
  uint64_t bytes = 0;
  const auto write = [&](const void* data, size_t size) {
    const std::string_view all(static_cast<const char*>(data), size);
    for (size_t at = 0; at < size; at += block_bytes) {
      const std::string_view block = all.substr(at, block_bytes);
      checksum.add(block.data(), block.size());
      file.write(block);
    }
    bytes += size;
  };
  const std::string header = make_header(entries);
  const uint64_t length = header.size();
  write(&length, sizeof length);
  write(header.data(), header.size());
  for (const Stored& entry : entries) write(entry.bytes.data(), entry.bytes.size());
  file.commit(Durability::synced);
  return {bytes, checksum.value()};
}

void read_shard(const fs::path& path, const Shard& expected, const Placer& place, Reading reading) {
  const std::string name = path.filename();
  const Fd file = open_with_size(path, expected.bytes);

  Checksum checksum;
  std::vector<char> discarded(block_bytes);
  const auto read = [&](void* into, uint64_t size) {
    for (uint64_t at = 0; at < size; at += block_bytes) {
      const size_t block = std::min<uint64_t>(block_bytes, size - at);
      char* const target = into != nullptr ? static_cast<char*>(into) + at : discarded.data();
      if (read_fully(file.get(), target, block, path) != block)
        throw Damaged("{} ends early", name);
      checksum.add(target, block);
    }
  };

  uint64_t length = 0;
  read(&length, sizeof length);
  if (length > std::min(largest_header, expected.bytes - sizeof length)) {
    throw Damaged("{} has a header of impossible length", name);
  }
  std::string header(length, '\0');
  read(header.data(), length);
  std::vector<Run> runs;
  try {
    runs = parse_header(header, expected.bytes - sizeof length - length);
  } catch (const std::exception& error) {
    throw Damaged("{} has a malformed header: {}", name, error.what());
  }
  std::vector<Wanted> wanted;
  for (const Run& run : runs) wanted.push_back(place(run.tensor, run.first, run.count));
  if (reading == Reading::what_is_wanted &&
      std::ranges::all_of(wanted, [](const Wanted& part) { return part.into.empty(); })) {
    return;
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto& [into, skip] = wanted[i];
    read(nullptr, skip * sizeof(float));
    read(into.data(), into.size_bytes());
    read(nullptr, (runs[i].count - skip - into.size()) * sizeof(float));
  }
  if (checksum.value() != expected.checksum) throw Damaged("{} does not match its checksum", name);
}

}  // namespace sgang::checkpoint
