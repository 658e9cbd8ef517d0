#include <algorithm>
#include <array>

#include "base/error.h"
#include "engine/data/formats.h"
#include "engine/data/numbers.h"
#include "engine/data/reader.h"

namespace sgang::engine {
namespace {

class IdxFile {
 public:
  IdxFile(const fs::path& path, size_t rank, const char* holds)
      : reader_(path), holds_(holds), header_(4 * (rank + 1)) {
    if (const size_t magic = header_word(), wanted = 0x800 + rank; magic != wanted) {
      throw InputError("{}: not an IDX file of {}: it starts with 0x{:08x}, not 0x{:08x}",
                       path.native(), holds, magic, wanted);
    }
    for (size_t i = 0; i < rank; ++i) {
      const size_t extent = dimensions_.emplace_back(header_word());
      if (extent == 0) throw InputError("{}: it holds no {}", path.native(), holds);
      if (extent > most_file_bytes / total_) {
        throw InputError("{}: its header promises more than the limit of 1 PiB", path.native());
      }
      total_ *= extent;
    }
    if (!reader_.gzipped()) require_size(size_of(open_input(path), path) - header_);
  }

  size_t extent(size_t dimension) const { return dimensions_[dimension]; }
  uint64_t total() const { return total_; }

  Rows load(const fs::path& cache) {
    const fs::path& path = reader_.path();
    Rows rows{.offset = header_, .stride = total_ / extent(0)};
    if (!reader_.gzipped()) {
      rows.storage = std::make_shared<Storage>(open_input(path), path, header_ + total_);
      return rows;
    }
    rows.offset = 0;
    if (total_ <= most_held_bytes) {
      // One byte more shows a file that is longer than its header says.
      Mapping memory = reserve_bytes(total_ + 1);
      require_size(reader_.read(memory.get(), total_ + 1));
      rows.storage = std::make_shared<Storage>(std::move(memory));
      return rows;
    }
    const auto inflate = [&](EntryWriter& writer) {
      std::vector<uint8_t> block(block_bytes);
      uint64_t found = 0;
      for (size_t got = 1; got != 0 && found <= total_; found += got) {
        got = reader_.read(block.data(), block.size());
        writer.write(block.data(), got);
      }
      require_size(found);
      return Notes{};
    };
    rows.storage = cached(cache, {"inflated", {path}}, inflate).bytes;
    return rows;
  }

 private:
  size_t header_word() {
    std::array<uint8_t, 4> word{};
    if (reader_.read(word.data(), word.size()) < word.size()) {
      throw InputError("{}: truncated: it ends inside the IDX header", reader_.path().native());
    }
    return size_t{word[0]} << 24 | size_t{word[1]} << 16 | size_t{word[2]} << 8 | word[3];
  }

  void require_size(uint64_t found) const {
    if (found < total_) {
      throw InputError("{}: truncated: its header promises {} {} in {} bytes, and {} are there",
                       reader_.path().native(), extent(0), holds_, total_, found);
    }
    if (found > total_) {
      throw InputError("{}: it holds more than the {} {} that its header promises",
                       reader_.path().native(), extent(0), holds_);
    }
  }

  FileReader reader_;
  const char* holds_;
  size_t header_;
  std::vector<size_t> dimensions_;
  uint64_t total_ = 1;
};

struct IdxPair {
  explicit IdxPair(const Source& source)
      : images(source.files[0], 3, "images"), labels(source.files[1], 1, "labels") {
    if (images.extent(0) != labels.extent(0)) {
      throw InputError("mismatched files: {} holds {} images, but {} holds {} labels",
                       source.files[0].native(), images.extent(0), source.files[1].native(),
                       labels.extent(0));
    }
    if (shape().size() > most_sample_values) {
      throw InputError("{}: an image has more than the limit of {} pixels",
                       source.files[0].native(), most_sample_values);
    }
  }

  SampleShape shape() const { return {images.extent(1), images.extent(2)}; }

  IdxFile images;
  IdxFile labels;
};

// Checkpoints hold this checksum, of the stored bytes.
uint64_t survey_idx(const Numbers& numbers, const fs::path& labels_path, size_t classes) {
  std::vector<uint8_t> scratch;
  const auto block = [&](const Rows& rows, uint64_t at) {
    const size_t size = std::min<uint64_t>(block_bytes, numbers.size * rows.stride - at);
    return std::span(rows.storage->read({rows.offset + at, size}, scratch), size);
  };
  Checksum of_labels;
  for (uint64_t at = 0; at < numbers.size; at += block_bytes) {
    const auto labels = block(numbers.labels, at);
    if (const auto largest = std::ranges::max_element(labels); *largest >= classes) {
      throw InputError("{}: sample {} has the label {}{}", labels_path.native(),
                       at + (largest - labels.begin()), *largest, label_fault(*largest, classes));
    }
    of_labels.add(labels.data(), labels.size());
  }
  Checksum of_all(of_labels.value());
  for (uint64_t at = 0; at < numbers.size * numbers.inputs.stride; at += block_bytes) {
    const auto pixels = block(numbers.inputs, at);
    of_all.add(pixels.data(), pixels.size());
  }
  return of_all.value();
}

}  // namespace

DataSummary inspect_idx(const Source& source) {
  const IdxPair pair(source);
  return {pair.shape(), pair.images.total() + pair.labels.total()};
}

std::unique_ptr<Dataset> load_idx_pair(const Source& source, size_t classes,
                                       const fs::path& cache) {
  IdxPair pair(source);
  Numbers numbers{pair.labels.total(), pair.shape(), pair.images.load(cache),
                  pair.labels.load(cache)};
  numbers.checksum = surveyed(numbers, cache, {"idx", source.files, {std::to_string(classes)}},
                              [&] { return survey_idx(numbers, source.files[1], classes); });
  return make_dataset(std::move(numbers));
}

}  // namespace sgang::engine
