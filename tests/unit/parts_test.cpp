#include "engine/checkpoint/parts.h"

#include <fcntl.h>

#include <ranges>

#include "base/json.h"
#include "engine/checkpoint/export.h"
#include "engine/checkpoint/frozen.h"
#include "engine/checkpoint/reader.h"
#include "launcher/provenance/folder.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// One rank's state, as the Python package lays it out.
struct StateFile {
  void add(const std::string& name, const std::string& type, const std::vector<uint64_t>& shape,
           std::string_view bytes) {
    header[name] = {{"dtype", type},
                    {"shape", shape},
                    {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  void add_piece(const checkpoint::Stored& whole, uint64_t first, uint64_t count) {
    const size_t each = checkpoint::size_of_type(whole.type);
    add(whole.tensor.name, whole.type, {count}, whole.bytes.substr(first * each, count * each));
    about["pieces"][whole.tensor.name] = {{"shape", whole.tensor.shape}, {"first", first}};
  }
  void add(const checkpoint::Stored& whole) {
    add(whole.tensor.name, whole.type, whole.tensor.shape, whole.bytes);
  }
  std::string bytes() const {
    Json all = header;
    all["__metadata__"] = {{"sgang", dump_json(about)}};
    const std::string text = dump_json(all);
    const uint64_t length = text.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
  }

  Json header = Json::object();
  Json about = Json::object();
  std::string data;
};

struct RescuedStore {
  checkpoint::Part write(const fs::path& path, const std::string& content) const {
    write_file(root / "memory", content + "beyond its end");
    return checkpoint::write_part(path, open_file(root / "memory", O_RDONLY).get(), content.size());
  }
  fs::path save_bytes(const std::vector<std::string>& states,
                      const fs::path& folder = "checkpoints") {
    const checkpoint::Directory directory(root / folder);
    const checkpoint::Id id{directory.claim("", 0), 0, 5};
    fs::path path = directory.path_of(id);
    make_directories(path);
    checkpoint::Manifest manifest{.progress = {.step = 5}};
    for (size_t rank = states.size(); rank-- > 0;) {
      manifest.parts.push_back(
          write(path / fmt::format("state-{:05}.safetensors", rank), states[rank]));
      manifest.parts.push_back(write(path / fmt::format("notes-{:05}.bin", rank), "notes"));
    }
    directory.commit(id, manifest);
    return path;
  }
  fs::path save(const std::vector<StateFile>& ranks, const fs::path& folder = "checkpoints") {
    std::vector<std::string> states;
    states.reserve(ranks.size());
    for (const StateFile& rank : ranks) states.push_back(rank.bytes());
    return save_bytes(states, folder);
  }
  std::string exported(const fs::path& path) const {
    checkpoint::export_weights(path, checkpoint::read_manifest(path), root / "out.safetensors");
    return read_file(root / "out.safetensors");
  }

  TemporaryDirectory root;
};

const checkpoint::Stored four_bytes{{"weights/w", {2, 2}}, "U8", "abcd", {}};

StateFile state_with(uint64_t first, uint64_t count) {
  StateFile state;
  state.add_piece(four_bytes, first, count);
  return state;
}

}  // namespace

TEST_CASE_METHOD(RescuedStore, "a part comes back as it was written, or is damaged") {
  const std::string content(3'000'000, 'x');
  const checkpoint::Part part = write(root / "notes", content);
  std::string back(content.size() + 1, '\0');
  back.resize(read_fully(open_part(root / "", part).get(), back.data(), back.size(), "notes"));
  CHECK((back == content));
  CHECK_THROWS_WITH(checkpoint::open_part(root / "x", {"../notes", part.bytes, part.checksum}),
                    Contains("no file of its own"));
  write_file(root / "notes", 'y' + content.substr(1));
  CHECK_THROWS_WITH(open_part(root / "", part), Contains("checksum"));
  write_file(root / "notes", "x");
  CHECK_THROWS_AS(open_part(root / "", part), checkpoint::Damaged);
  CHECK_THROWS_WITH(checkpoint::Directory(root / "").commit({1}, {.parts = {part}}),
                    Contains("is not there"));
}

TEST_CASE_METHOD(RescuedStore, "only a manifest with parts has format 3, which a run refuses") {
  CHECK_THAT(checkpoint::encode_manifest({}), Contains("\"version\": 1") && !Contains("parts"));
  CHECK_THAT(checkpoint::encode_manifest({.aliases = {{"a", "b"}}}), Contains("\"version\": 2"));
  const fs::path path = save({state_with(0, 4)});
  CHECK_THAT(read_file(path / "manifest.json"), Contains("\"version\": 3"));
  CHECK_THROWS_WITH(require_shards(path, checkpoint::read_manifest(path)), Contains("sgang.keep"));
}

TEST_CASE_METHOD(RescuedStore, "rescued weights export to the same bytes under any sharding") {
  Random random(17);
  for (int round = 0; round < 40; ++round) {
    const std::vector<std::string> types{"F32", "BF16", "F16", "I64", "U8"};
    std::vector<std::string> contents(random.between(1, 5));
    std::vector<checkpoint::Stored> weights;
    for (std::string& content : contents) {
      checkpoint::Tensor tensor{fmt::format("weights/w{}", weights.size())};
      for (int axis = random.between(0, 3); axis > 0; --axis)
        tensor.shape.push_back(random.below(5));
      const std::string& type = random.pick(types);
      content.resize(tensor.count() * checkpoint::size_of_type(type));
      for (char& byte : content) byte = static_cast<char>(random.below(256));
      weights.push_back({tensor, type, content, {}});
    }
    StateFile replicated;
    for (const checkpoint::Stored& weight : weights) replicated.add(weight);

    std::vector<StateFile> ranks(random.between(1, 4));
    for (const checkpoint::Stored& weight : std::views::reverse(weights)) {
      const bool cut = random.below(4) != 0;
      const std::string other(weight.bytes.size(), 'x');
      uint64_t first = 0;
      for (StateFile& rank : ranks) {
        const uint64_t left = weight.tensor.count() - first;
        const uint64_t count = &rank == &ranks.back() ? left : random.below(left + 1);
        if (cut) {
          rank.add_piece(weight, std::exchange(first, first + count), count);
        } else {
          rank.add({weight.tensor, weight.type, &rank == ranks.data() ? weight.bytes : other, {}});
        }
        rank.add("optimizer/" + weight.tensor.name, "C128", {1}, "0123456789abcdef");
      }
    }
    // Hybrid sharding has each piece more than once.
    if (random.below(3) == 0) ranks.push_back(ranks.back());
    const fs::path sharded = save(ranks);
    checkpoint::verify(sharded);
    REQUIRE(exported(sharded) == exported(save({replicated})));
  }
}

TEST_CASE_METHOD(RescuedStore, "a rescued model exports widened, tied, and with its files") {
  StateFile state;
  state.add("weights/_orig_mod.a", "BF16", {1}, "\x80\x3f");
  state.add("optimizer/a", "F32", {1}, "mean");
  state.about["aliases"] = {{"weights/b", "weights/_orig_mod.a"}, {"weights/c", "weights/base"}};
  state.about["files"] = {{"config.json", "{}"},
                          {"sgang-export.json", R"({"files": {"adapter.safetensors": {"x": "b"}},
                                                    "left_out": {"a": [], "base": ["0"]}})"}};
  const fs::path path = save({state});
  const std::string one("\0\0\x80\x3f", 4);
  CHECK_THAT(exported(path),
             Contains(R"("b":{"dtype":"F32")") && !Contains("mean") && !Contains(R"("c")"));
  CHECK(exported(path).ends_with(one + one));
  checkpoint::export_folder(path, checkpoint::read_manifest(path), root / "model");
  CHECK(list_directory(root / "model") ==
        std::vector<std::string>{"adapter.safetensors", "config.json"});
}

TEST_CASE_METHOD(RescuedStore, "pieces that do not make a whole are damage, unless that is known") {
  for (std::vector<StateFile> ranks : {std::vector{state_with(0, 1), state_with(2, 2)},
                                       std::vector{state_with(0, 3), state_with(2, 2)},
                                       std::vector{state_with(0, 3), state_with(4, 0)}}) {
    CHECK_THROWS_AS(checkpoint::verify(save(ranks)), checkpoint::Damaged);
    CHECK_THROWS_AS(exported(save(ranks)), checkpoint::Damaged);
    ranks.back().about["unexportable"] = "it is cut along another axis";
    CHECK_NOTHROW(checkpoint::verify(save(ranks)));
    CHECK_THROWS_WITH(exported(save(ranks)), Contains("another axis"));
  }
  const fs::path path = save({state_with(0, 4)});
  write_file(path / "notes-00000.bin", "motes");
  CHECK_THROWS_AS(checkpoint::verify(path), checkpoint::Damaged);
}

TEST_CASE_METHOD(RescuedStore, "a mangled state file is either some weights or an Error") {
  Random random(18);
  int refused = 0;
  for (int i = 0; i < 200; ++i) {
    const fs::path path = save_bytes({random.mutate(state_with(0, 4).bytes())});
    try {
      exported(path);
    } catch (const Error&) {
      ++refused;
    }
    fs::remove_all(root / "checkpoints");
  }
  CHECK(refused > 100);
}

TEST_CASE_METHOD(RescuedStore, "provenance does not see the copy that a script did not ask for") {
  const spec::JobSpec job{.directory = "/nowhere"};
  const provenance::Folder folder(job, root / "checkpoints");
  const fs::path copy = save({state_with(0, 4)}, "checkpoints/.sgang-rescue/loop-2");
  CHECK(provenance::is_empty(folder.path()));
  CHECK(folder.contents().fingerprint.empty());
  // But --fresh must not find it again.
  CHECK(folder.move_aside());
  CHECK_FALSE(fs::exists(copy));
}

TEST_CASE_METHOD(RescuedStore, "a script's later loops are among its checkpoints") {
  const spec::JobSpec job{.directory = "/nowhere"};
  const provenance::Folder folder(job, root / "checkpoints");
  save({state_with(0, 4)});
  const std::string before = folder.contents().fingerprint;
  const fs::path later = save({state_with(0, 4)}, "checkpoints/loop-2");
  make_directories(root / "checkpoints/loop-3");
  CHECK(folder.contents().fingerprint != before);
  const fs::path aside = folder.move_aside().value();
  CHECK(folder.contents().fingerprint.empty());
  CHECK(checkpoint::is_committed(aside / "loop-2" / later.filename()));
}

}  // namespace sgang::test
