#include <numeric>

#include "engine/data/dataset.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// Loads and reads all of each mangled copy of `good`, and returns how many were refused.
int refused_copies(const fs::path& path, const std::string& good,
                   const engine::TrainConfig& train) {
  Random random(11);
  int refused = 0;
  for (int i = 0; i <= 300; ++i) {
    const std::string content = i == 0 ? good : random.mutate(good);
    CAPTURE(content);
    write_file(path, content);
    bool checked = false;
    try {
      checked = engine::check_data(train);
      const engine::Data data = engine::load_data(train, {});
      const engine::SampleShape shape = data.train->shape();
      std::vector<uint64_t> ids(data.train->size());
      std::iota(ids.begin(), ids.end(), 0);
      std::vector<float> inputs(ids.size() * shape.size());
      std::vector<int32_t> labels(ids.size() * shape.labels());
      data.train->read(ids, inputs.data(), labels.data());
      const auto [least, most] = std::ranges::minmax(labels);
      const bool text = shape.tokens != 0;
      REQUIRE(checked);
      REQUIRE(least >= (text ? engine::no_token : 0));
      REQUIRE(std::cmp_less(most, text ? data.vocabulary.size() : train.classes));
      REQUIRE(std::ranges::all_of(inputs, [](float value) { return std::isfinite(value); }));
    } catch (const InputError& error) {
      REQUIRE(i != 0);
      REQUIRE_THAT(error.what(), Contains(path.filename().native()));
      ++refused;
    }
  }
  return refused;
}

std::string npy(const std::string& type, const std::string& shape, const std::string& values) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}\n", type, shape);
  return std::string("\x93NUMPY\1") + '\0' + static_cast<char>(header.size()) + '\0' + header +
         values;
}

}  // namespace

TEST_CASE("mangled data is either read or refused by name") {
  const TemporaryDirectory directory;
  engine::TrainConfig train{.data = directory.path()};
  int refused = 0;
  SECTION("NumPy") {
    write_file(directory / "y.npy", npy("|u1", "3,", {1, 2, 3}));
    refused = refused_copies(directory / "x.npy", npy(">f2", "3, 2", "abcdefghijkl"), train);
  }
  SECTION("CSV") {
    refused = refused_copies(directory / "rows.csv",
                             "a,\"b \"\"c\"\"\",label\r\n1.5,-2e3,1\r\n\"3\",4,2\n\n5,6,0", train);
  }
  SECTION("CSV with names") {
    refused = refused_copies(directory / "rows.csv", "1,5;2;cat\n3;4,25;dog\n5;6;cat\n", train);
  }
  SECTION("text") {
    train.model = {engine::ModelKind::bert};
    train.bert.sequence = 6;
    refused = refused_copies(directory / "book.txt",
                             "Ça va, naïve 漢字 [MASK] 한국어 😀 banana bandana\n", train);
  }
  CHECK(refused > 30);
}

}  // namespace sgang::test
