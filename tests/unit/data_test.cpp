#include <zlib.h>

#include <set>

#include "base/error.h"
#include "engine/data/dataset.h"
#include "engine/data/order.h"
#include "support/support.h"

namespace sgang::test {
namespace {

std::string idx(const std::vector<uint8_t>& dimensions, const std::string& values) {
  std::string bytes{0, 0, 8, static_cast<char>(dimensions.size())};
  for (const uint8_t extent : dimensions) bytes += {0, 0, 0, static_cast<char>(extent)};
  return bytes + values;
}

void write_gzip(const fs::path& path, const std::string& content) {
  gzFile file = ::gzopen(path.c_str(), "wb");
  ::gzwrite(file, content.data(), content.size());
  ::gzclose(file);
}

}  // namespace

TEST_CASE("IDX files") {
  const TemporaryDirectory directory;
  const fs::path images = directory / "train-images-idx3-ubyte";
  const fs::path zipped = directory / "train-images-idx3-ubyte.gz";
  const fs::path labels = directory / "train-labels-idx1-ubyte";
  const std::string good = idx({3, 1, 2}, {0, 1, 2, 3, 51, '\xFF'});
  write_file(images, good);
  write_file(labels, idx({3}, {7, 8, 9}));
  const auto load = [&] { return engine::load_idx(directory.path(), 10); };

  SECTION("give pixels from 0 to 1, whether or not they are gzipped") {
    const std::string plain = load().train->fingerprint();
    fs::remove(images);
    write_gzip(zipped, good);
    const engine::Data data = load();
    std::array<float, 4> inputs{};
    std::array<int32_t, 2> classes{};
    data.train->read(std::array<uint64_t, 2>{2, 0}, inputs.data(), classes.data());
    CHECK(inputs[0] == Approx(0.2));
    CHECK(inputs[1] == 1);
    CHECK(inputs[2] == 0);
    CHECK(classes == std::array{9, 7});
    CHECK(data.train->fingerprint() == plain);
    CHECK(!data.test);
  }
  SECTION("cut short anywhere are refused by name") {
    write_gzip(zipped, good);
    for (const fs::path& path : {images, zipped}) {
      const std::string whole = read_file(path);
      for (size_t length = 0; length < whole.size(); ++length) {
        CAPTURE(length);
        write_file(path, whole.substr(0, length));
        CHECK_THROWS_WITH(load(), Contains(path.native() + ": truncated"));
      }
      fs::remove(path);
    }
  }
  SECTION("that do not belong together are refused") {
    write_file(labels, idx({2}, {7, 8}));
    CHECK_THROWS_WITH(load(), Contains("holds 3 images, but") && Contains("holds 2 labels"));
    write_file(labels, idx({3}, {7, 10, 9}));
    CHECK_THROWS_WITH(load(), Contains("sample 1 has the label 10, but train.classes is 10"));
    write_file(labels, good);
    CHECK_THROWS_WITH(load(), Contains("not an IDX file of labels"));
    write_file(labels, idx({3}, {7, 8, 9, 1}));
    CHECK_THROWS_WITH(load(), Contains("holds more than the 3 labels"));
    write_file(labels, idx({3}, {7, 8, 9}));
    write_file(directory / "t10k-images-idx3-ubyte", idx({1, 2, 1}, {0, 0}));
    CHECK_THROWS_WITH(load(), Contains("has no t10k-labels-idx1-ubyte"));
    write_file(directory / "t10k-labels-idx1-ubyte", idx({1}, {0}));
    CHECK_THROWS_WITH(load(), Contains("training images are 1x2, test images 2x1"));
  }
  SECTION("mangled are either read or an InputError") {
    Random random(10);
    int refused = 0;
    for (int i = 0; i < 300; ++i) {
      write_file(images, random.mutate(good));
      try {
        load();
      } catch (const InputError&) {
        ++refused;
      }
    }
    CHECK(refused > 200);
  }
}

TEST_CASE("an epoch uses every sample once, in an order of its own") {
  for (const uint64_t size : {1, 2, 3, 16, 17, 255, 256, 1000, 4097}) {
    std::set<uint64_t> seen;
    size_t unmoved = 0;
    for (uint64_t position = 0; position < size; ++position) {
      const uint64_t sample = engine::shuffled(1, 0, size, position);
      seen.insert(sample);
      if (sample == engine::shuffled(1, 1, size, position) ||
          sample == engine::shuffled(2, 0, size, position)) {
        ++unmoved;
      }
    }
    CHECK(seen.size() == size);
    CHECK(*seen.rbegin() == size - 1);
    CHECK(unmoved < 10);
  }
}

}  // namespace sgang::test
