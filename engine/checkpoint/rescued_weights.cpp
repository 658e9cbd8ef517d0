#include "engine/checkpoint/rescued_weights.h"

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "engine/checkpoint/checked_file.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/parts.h"

namespace sgang::checkpoint {
namespace {

// A run of a weight's values in one state file.
struct Piece {
  Tensor whole;
  std::string type;
  uint64_t first = 0;
  uint64_t count = 0;
  uint64_t offset = 0;  // in the file
  uint64_t bytes = 0;
};

struct StateHeader {
  std::vector<Piece> pieces;
  std::map<std::string, std::string> aliases;
  std::map<std::string, std::string> files;
  std::string unexportable;
};

// Unlike Json, nlohmann::json finds a key without a search.
Piece parse_piece(const std::string& name, const nlohmann::json& entry, const nlohmann::json& cuts,
                  uint64_t data_start, uint64_t file_bytes) {
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  Piece piece{.whole = {name, entry.at("shape")},
              .type = entry.at("dtype"),
              .offset = data_start + begin,
              .bytes = end - begin};
  piece.count = piece.whole.count();
  if (const auto cut = cuts.find(name); cut != cuts.end()) {
    cut->at("shape").get_to(piece.whole.shape);
    cut->at("first").get_to(piece.first);
  }
  const uint64_t each = size_of_type(piece.type);
  const uint64_t all = piece.whole.count();
  if (begin > end || end > file_bytes - data_start ||
      (each != 0 && (piece.bytes % each != 0 || piece.bytes / each != piece.count)) ||
      (piece.count > 0 && (piece.first > all || piece.count > all - piece.first))) {
    throw Error("bad entry {}", quote(name));
  }
  return piece;
}

StateHeader parse_state_header(std::string_view text, uint64_t file_bytes) {
  const auto entries = nlohmann::json::parse(text);
  const auto about =
      nlohmann::json::parse(entries.at("__metadata__").at("sgang").get<std::string>());
  StateHeader header;
  const auto take = [&](const char* key, auto& value) {
    if (const auto found = about.find(key); found != about.end() && !found->is_null())
      found->get_to(value);
  };
  take("aliases", header.aliases);
  take("files", header.files);
  take("unexportable", header.unexportable);
  if (!header.unexportable.empty()) return header;
  const nlohmann::json none;
  const nlohmann::json& cuts = about.contains("pieces") ? about.at("pieces") : none;
  for (const auto& [name, entry] : entries.items()) {
    if (!name.starts_with(weights_prefix)) continue;
    header.pieces.push_back(
        parse_piece(name, entry, cuts, sizeof(uint64_t) + text.size(), file_bytes));
  }
  std::ranges::sort(header.pieces, {}, &Piece::offset);
  return header;
}

std::string read_at(const Fd& file, const Part& part, uint64_t offset, uint64_t size) {
  if (offset > part.bytes || size > part.bytes - offset) throw Damaged("{} ends early", part.file);
  if (::lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) < 0)
    throw_errno("cannot read {}", part.file);
  std::string bytes(size, '\0');
  if (read_fully(file.get(), bytes.data(), size, part.file) != size)
    throw Damaged("{} ends early", part.file);
  return bytes;
}

StateHeader read_state_header(const Fd& file, const Part& part) {
  uint64_t length = 0;
  read_at(file, part, 0, sizeof length).copy(reinterpret_cast<char*>(&length), sizeof length);
  if (length > largest_header) throw Damaged("{} has a header of impossible length", part.file);
  const std::string text = read_at(file, part, sizeof length, length);
  try {
    return parse_state_header(text, part.bytes);
  } catch (const std::exception& error) {
    throw Damaged("{} has a malformed header: {}", part.file, error.what());
  }
}

// Gathers each weight's pieces from one state file after another.
class Assembly {
 public:
  enum class Keeps : uint8_t { values, places };
  explicit Assembly(Keeps keeps) : keeps_(keeps) {}

  // The lowest rank comes first, since its copy counts where several have one.
  void add_all(const fs::path& checkpoint, const Manifest& manifest) {
    std::vector<Part> parts = manifest.parts;
    std::ranges::sort(parts, {},
                      [](const Part& part) { return std::pair(part.file.size(), part.file); });
    if (std::ranges::none_of(parts, is_state_file)) throw Damaged("it has no state file");
    for (const Part& part : parts) {
      if (is_state_file(part)) add(open_part(checkpoint, part), part);
    }
  }

  const std::string& unexportable() const { return unexportable_; }

  RescuedWeights join() && {
    for (auto& [name, gathered] : weights_) result_.weights.push_back(join(std::move(gathered)));
    std::erase_if(result_.aliases,
                  [&](const auto& alias) { return !weights_.contains(alias.second); });
    return std::move(result_);
  }

 private:
  struct Gathered {
    Tensor tensor;
    std::string type;
    std::map<uint64_t, std::pair<uint64_t, std::string>> runs;  // count and bytes, by first value
  };

  void add(const Fd& file, const Part& part) {
    StateHeader header = read_state_header(file, part);
    result_.aliases.merge(header.aliases);
    result_.files.merge(header.files);
    if (unexportable_.empty()) unexportable_ = header.unexportable;
    for (const Piece& piece : header.pieces) {
      const std::string& name = piece.whole.name;
      const auto [place, fresh] = weights_.try_emplace(name, Gathered{piece.whole, piece.type});
      Gathered& weight = place->second;
      if (weight.tensor != piece.whole || weight.type != piece.type) {
        // A buffer that each rank has whole may differ between them.
        if (piece.count == piece.whole.count() && is_whole(weight)) continue;
        throw Damaged("the parts disagree on the shape or type of {}", name);
      }
      if (piece.count == 0 || weight.runs.contains(piece.first)) continue;
      weight.runs[piece.first] = {piece.count, keeps_ == Keeps::values
                                                   ? read_at(file, part, piece.offset, piece.bytes)
                                                   : ""};
    }
  }

  static bool is_whole(const Gathered& weight) {
    const auto start = weight.runs.find(0);
    return (start != weight.runs.end() ? start->second.first : 0) == weight.tensor.count();
  }

  static RescuedWeights::Weight join(Gathered gathered) {
    const std::string& name = gathered.tensor.name;
    uint64_t covered = 0;
    size_t size = 0;
    for (const auto& [first, run] : gathered.runs) {
      if (first != covered) throw Damaged("the parts hold {} with gaps or overlaps", name);
      covered += run.first;
      size += run.second.size();
    }
    if (covered != gathered.tensor.count()) throw Damaged("the parts lack some of {}", name);
    RescuedWeights::Weight weight{std::move(gathered.tensor), std::move(gathered.type)};
    weight.bytes.reserve(size);
    for (const auto& [first, run] : gathered.runs) weight.bytes += run.second;
    return weight;
  }

  Keeps keeps_;
  std::map<std::string, Gathered> weights_;
  std::string unexportable_;
  RescuedWeights result_;
};

}  // namespace

RescuedWeights read_rescued_weights(const fs::path& checkpoint, const Manifest& manifest) {
  Assembly assembly(Assembly::Keeps::values);
  assembly.add_all(checkpoint, manifest);
  if (!assembly.unexportable().empty())
    throw InputError("cannot export {}: {}", checkpoint.native(), assembly.unexportable());
  return std::move(assembly).join();
}

void verify_parts(const fs::path& checkpoint, const Manifest& manifest) {
  for (const Part& part : manifest.parts) {
    if (!is_state_file(part)) open_part(checkpoint, part);
  }
  Assembly assembly(Assembly::Keeps::places);
  assembly.add_all(checkpoint, manifest);
  if (assembly.unexportable().empty()) std::move(assembly).join();
}

}  // namespace sgang::checkpoint
