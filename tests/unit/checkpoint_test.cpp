#include <xxhash.h>

#include <numeric>

#include "engine/checkpoint/export.h"
#include "engine/checkpoint/reader.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using checkpoint::Damaged;
using checkpoint::Id;

const checkpoint::Tensor weight{"weights/w", {2, 5}};
const checkpoint::Tensor moment{"adam.mean/w", {2, 5}};

struct Store {
  // The weight is step, step + 1, ..., cut over the shards.
  checkpoint::Manifest write(const Id& id, size_t shards = 2) const {
    std::vector<float> values(10);
    std::iota(values.begin(), values.end(), static_cast<float>(id.step));
    checkpoint::Manifest manifest{.progress = {.step = id.step}, .tensors = {weight, moment}};
    make_directories(directory.path_of(id));
    for (size_t i = 0; i < shards; ++i) {
      const size_t first = 10 * i / shards;
      std::vector<checkpoint::Slice> slices{
          {weight, first, std::span(values).subspan(first, 10 * (i + 1) / shards - first)}};
      if (i == 0) slices.push_back({moment, 0, values});
      manifest.shards.push_back(
          write_safetensors(directory.path_of(id) / checkpoint::Shard::file_name(i), slices));
    }
    return manifest;
  }
  void save(const Id& id, size_t shards = 2) const { directory.commit(id, write(id, shards)); }

  // The last value of the newest readable weight.
  float newest() const {
    std::vector<float> values(10);
    use_newest(directory.committed(), [&](const checkpoint::Entry& entry,
                                          const checkpoint::Manifest& manifest) {
      read_tensors(entry.path, manifest, std::array{checkpoint::Slice{weight, 0, values}});
    });
    return values.back();
  }

  std::vector<uint64_t> steps() const {
    std::vector<uint64_t> result;
    for (const auto& entry : directory.committed()) result.push_back(entry.id.step);
    return result;
  }

  TemporaryDirectory root;
  checkpoint::Directory directory{root / "checkpoints"};
};

}  // namespace

TEST_CASE_METHOD(Store, "equal weights export to equal bytes, however they were sharded") {
  for (const size_t shards : {1, 3}) {
    const Id id{1, shards, 100};
    save(id, shards);
    export_weights(directory.path_of(id), checkpoint::read_manifest(directory.path_of(id)),
                   root / std::to_string(shards));
  }
  CHECK(read_file(root / "1") == read_file(root / "3"));
  CHECK_THAT(read_file(root / "1"),
             Contains(R"("w":{"dtype":"F32","shape":[2,5])") && !Contains("adam"));
  CHECK(newest() == 109);
}

TEST_CASE_METHOD(Store, "a change to any byte of a checkpoint is found") {
  const Id id{1, 1, 100};
  save(id);
  const auto verify = [&] {
    read_tensors(directory.path_of(id), checkpoint::read_manifest(directory.path_of(id)), {});
  };
  for (const std::string& name : list_directory(directory.path_of(id))) {
    const fs::path path = directory.path_of(id) / name;
    const std::string whole = read_file(path);
    for (size_t at = 0; at < whole.size(); ++at) {
      CAPTURE(name, at);
      std::string changed = whole;
      changed[at] = static_cast<char>(changed[at] ^ (1 << at % 8));
      write_file(path, at % 5 == 0 ? whole.substr(0, at) : changed);
      REQUIRE_THROWS_AS(verify(), Damaged);
    }
    write_file(path, whole);
  }
  CHECK_NOTHROW(verify());
}

TEST_CASE_METHOD(Store, "the reader withstands mangled files whose checksums are right") {
  const Id id{1, 1, 100};
  const checkpoint::Manifest good = write(id);
  const fs::path shard = directory.path_of(id) / checkpoint::Shard::file_name(1);
  const std::string whole = read_file(shard);
  const std::string text = encode_manifest(good);
  Random random(11);
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    try {
      checkpoint::Manifest manifest = good;
      const std::string bytes = i % 2 == 0 ? random.mutate(whole) : whole;
      write_file(shard, bytes);
      manifest.shards[1] = {bytes.size(), XXH3_64bits(bytes.data(), bytes.size())};
      if (i % 2 == 1) {
        const std::string rest = '\n' + random.mutate(text.substr(text.find('\n') + 1));
        manifest = checkpoint::decode_manifest(
            fmt::format(R"({{"xxh3": "{:016x}",{})", XXH3_64bits(rest.data(), rest.size()), rest));
      }
      std::vector<float> values(10);
      read_tensors(directory.path_of(id), manifest,
                   std::array{checkpoint::Slice{weight, 0, values}});
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 1000);
}

TEST_CASE_METHOD(Store,
                 "readers fall back past what is unfinished or damaged, but not to nothing") {
  save({1, 1, 100});
  save({1, 1, 200});
  write({1, 1, 300});
  CHECK(newest() == 209);
  fs::remove(directory.path_of({1, 1, 200}) / checkpoint::Shard::file_name(1));
  CHECK(newest() == 109);
  write_file(directory.path_of({1, 1, 100}) / "manifest.json", "");
  CHECK_THROWS_WITH(newest(), Contains("every checkpoint in"));
}

TEST_CASE_METHOD(Store,
                 "a replaced incarnation cannot commit, and its late commits are passed over") {
  CHECK(directory.claim("first", 1) == 1);
  save({1, 1, 100});
  const checkpoint::Manifest late = write({1, 1, 200});
  CHECK(directory.claim("second", 5) == 2);
  CHECK_THROWS_WITH(directory.commit({1, 1, 200}, late),
                    Contains("another job (second) has taken over"));
  // As if it had frozen between that check and its rename.
  write_file(directory.path_of({1, 1, 200}) / "manifest.json", encode_manifest(late));
  CHECK(newest() == 109);
  CHECK(directory.claim("second", 6) == 3);
  CHECK(newest() == 109);
  CHECK_THROWS_WITH(directory.claim("second", 4), Contains("generation 4 has been replaced by 6"));
}

TEST_CASE_METHOD(Store, "an evicted rank cannot commit what its generation left unfinished") {
  const checkpoint::Manifest stalled = write({1, 1, 100});
  directory.abandon_before({1, 2, 0});
  CHECK_THROWS_AS(directory.commit({1, 1, 100}, stalled), Error);
  CHECK(directory.entries().empty());
}

TEST_CASE_METHOD(Store, "pruning and moving aside touch only checkpoints") {
  for (const uint64_t step : {100, 200, 300}) save({1, 1, step});
  write({1, 1, 400});
  write_file(directory.path() / "step-notes.txt", "mine");
  directory.prune(2);
  CHECK(steps() == std::vector<uint64_t>{200, 300});
  const auto aside = directory.move_aside();
  CHECK(steps().empty());
  CHECK(checkpoint::Directory(*aside).committed().size() == 2);
  CHECK(read_file(directory.path() / "step-notes.txt") == "mine");
}

TEST_CASE_METHOD(Store, "pruning keeps each step once, and the last that a loss has vouched for") {
  using checkpoint::Phase;
  save({1, 1, 100});
  for (const Phase phase : {Phase::regular, Phase::in_step, Phase::after_step})
    save({1, 1, 200, phase});
  save({1, 1, 201, Phase::in_step});
  directory.prune(1, 199);
  CHECK(steps() == std::vector<uint64_t>{100, 201});
  save({2, 1, 201});
  directory.prune(2);
  CHECK(steps() == std::vector<uint64_t>{100, 201});
  CHECK(directory.committed().back().id == Id{2, 1, 201});
}

TEST_CASE("a later format is not taken for damage") {
  const std::string rest = "\n\"version\": 4}";
  CHECK_THROWS_AS(checkpoint::decode_manifest(fmt::format(
                      R"({{"xxh3": "{:016x}",{})", XXH3_64bits(rest.data(), rest.size()), rest)),
                  InputError);
}

}  // namespace sgang::test
