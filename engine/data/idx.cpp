#include <fcntl.h>
#include <libdeflate.h>
#include <sys/mman.h>
#include <xxhash.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/error.h"
#include "engine/data/dataset.h"
#include "engine/data/pixels.h"

namespace sgang::engine {
namespace {

constexpr size_t most_bytes = size_t{16} << 30;

// Pages that cost nothing until they are touched, so that neither does a header that lies.
struct Unmap {
  size_t size;
  void operator()(uint8_t* data) const { ::munmap(data, size); }
};
using Mapping = std::unique_ptr<uint8_t, Unmap>;

Mapping reserve_bytes(size_t size) {
  void* const data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw Error("out of memory: cannot allocate {} bytes", size);
  ::madvise(data, size, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(data), Unmap{size}};
}

// In a third of zlib's time, which a replacement rank spends before it can join. False unless the
// file is one sound gzip stream of exactly `size` bytes, and small enough to hold beside them.
bool inflate_whole(const fs::path& path, uint8_t* into, size_t size) {
  const size_t stored = fs::file_size(path);
  if (stored > size_t{256} << 20) return false;
  const Mapping input = reserve_bytes(stored);
  if (read_fully(open_file(path, O_RDONLY).get(), input.get(), stored, path) != stored)
    return false;
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  size_t used = 0;
  return inflater &&
         libdeflate_gzip_decompress_ex(inflater.get(), input.get(), stored, into, size, &used,
                                       nullptr) == LIBDEFLATE_SUCCESS &&
         used == stored;
}

struct IdxFile {
  fs::path path;
  std::vector<size_t> dimensions;
  std::span<const uint8_t> values;
  Mapping memory;
};

// zlib reads a file that is not gzipped as it is.
class Reader {
 public:
  explicit Reader(const fs::path& path) : path_(path), file_(::gzopen(path.c_str(), "rbe")) {
    if (file_ == nullptr) throw InputError("cannot open {}: {}", path.native(), errno_text());
    ::gzbuffer(file_, 1 << 17);
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { ::gzclose(file_); }

  bool gzipped() { return ::gzdirect(file_) == 0; }

  size_t read(uint8_t* into, size_t size) {
    const size_t got = ::gzfread(into, 1, size, file_);
    int status = Z_OK;
    ::gzerror(file_, &status);
    if (status == Z_ERRNO) throw Error("cannot read {}: {}", path_.native(), errno_text());
    if (status != Z_OK) {
      throw InputError("{}: {}; fetch or copy the file again", path_.native(),
                       status == Z_BUF_ERROR ? "truncated: the gzip stream ends early"
                                             : "damaged: the gzip stream does not decode");
    }
    return got;
  }

 private:
  fs::path path_;
  gzFile file_;
};

IdxFile read_idx(const fs::path& path, size_t rank, const char* holds) {
  Reader reader(path);
  const auto header_word = [&] {
    std::array<uint8_t, 4> word{};
    if (reader.read(word.data(), word.size()) < word.size()) {
      throw InputError("{}: truncated: it ends inside the IDX header", path.native());
    }
    return size_t{word[0]} << 24 | size_t{word[1]} << 16 | size_t{word[2]} << 8 | word[3];
  };
  if (const size_t magic = header_word(), wanted = 0x800 + rank; magic != wanted) {
    throw InputError("{}: not an IDX file of {}: it starts with 0x{:08x}, not 0x{:08x}",
                     path.native(), holds, magic, wanted);
  }
  IdxFile file{.path = path};
  size_t total = 1;
  for (size_t i = 0; i < rank; ++i) {
    const size_t extent = file.dimensions.emplace_back(header_word());
    if (extent == 0) throw InputError("{}: it holds no {}", path.native(), holds);
    if (extent > most_bytes / total) {
      throw InputError("{}: its header promises more than the limit of {} GiB", path.native(),
                       most_bytes >> 30);
    }
    total *= extent;
  }
  const size_t header = 4 * (rank + 1);
  file.memory = reserve_bytes(header + total);
  uint8_t* const values = file.memory.get() + header;
  file.values = {values, total};
  if (reader.gzipped() && inflate_whole(path, file.memory.get(), header + total)) return file;
  if (const size_t got = reader.read(values, total); got < total) {
    throw InputError("{}: truncated: its header promises {} {} in {} bytes, and {} are there",
                     path.native(), file.dimensions[0], holds, total, got);
  }
  if (uint8_t extra = 0; reader.read(&extra, 1) != 0) {
    throw InputError("{}: it holds more than the {} {} that its header promises", path.native(),
                     file.dimensions[0], holds);
  }
  return file;
}

class IdxDataset final : public Dataset {
 public:
  IdxDataset(const fs::path& images, const fs::path& labels, size_t classes)
      : images_(read_idx(images, 3, "images")), labels_(read_idx(labels, 1, "labels")) {
    if (images_.dimensions[0] != labels_.dimensions[0]) {
      throw InputError("mismatched files: {} holds {} images, but {} holds {} labels",
                       images.native(), images_.dimensions[0], labels.native(),
                       labels_.dimensions[0]);
    }
    if (const auto largest = std::ranges::max_element(labels_.values); *largest >= classes) {
      throw InputError("{}: sample {} has the label {}, but train.classes is {}", labels.native(),
                       largest - labels_.values.begin(), *largest, classes);
    }
  }

  size_t size() const override { return labels_.values.size(); }
  SampleShape shape() const override { return {images_.dimensions[1], images_.dimensions[2]}; }

  std::string fingerprint() const override {
    const uint64_t hash = XXH3_64bits_withSeed(images_.values.data(), images_.values.size(),
                                               XXH3_64bits(labels_.values.data(), size()));
    return fmt::format("{} samples with checksum {:016x}", size(), hash);
  }

  void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const override {
    const size_t pixels = shape().size();
    for (size_t i = 0; i < ids.size(); ++i) {
      // Shuffled samples are far apart, where the processor cannot guess the next.
      for (size_t line = 0; i + 1 < ids.size() && line < pixels; line += 64) {
        __builtin_prefetch(&images_.values[ids[i + 1] * pixels + line]);
      }
      scale_pixels(&images_.values[ids[i] * pixels], pixels, inputs + i * pixels);
      labels[i] = labels_.values[ids[i]];
    }
  }

 private:
  IdxFile images_;
  IdxFile labels_;
};

// Browsers and archivers turn "-idx3" into ".idx3", and torchvision keeps the files in "raw".
std::optional<fs::path> find_idx(const fs::path& directory, const std::string& stem, int rank) {
  for (const char* form : {"{}-idx{}-ubyte", "{}.idx{}-ubyte", "raw/{}-idx{}-ubyte"}) {
    for (const char* suffix : {"", ".gz"}) {
      fs::path path = directory / (fmt::format(fmt::runtime(form), stem, rank) + suffix);
      if (std::error_code ignored; fs::is_regular_file(path, ignored)) return path;
    }
  }
  return std::nullopt;
}

std::unique_ptr<Dataset> load_split(const fs::path& directory, const std::string& split,
                                    size_t classes, bool required) {
  const auto images = find_idx(directory, split + "-images", 3);
  const auto labels = find_idx(directory, split + "-labels", 1);
  if (images && labels) return std::make_unique<IdxDataset>(*images, *labels, classes);
  if (!images && !labels && !required) return nullptr;
  throw InputError("{} has no {}-{}-ubyte, plain or .gz", directory.native(), split,
                   images ? "labels-idx1" : "images-idx3");
}

}  // namespace

Data load_idx(const fs::path& directory, size_t classes) {
  if (!Fd(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC))) {
    throw InputError("cannot open the data directory {}: {}", directory.native(), errno_text());
  }
  Data data{load_split(directory, "train", classes, true),
            load_split(directory, "t10k", classes, false)};
  if (data.test && data.test->shape() != data.train->shape()) {
    throw InputError("mismatched files in {}: training images are {}x{}, test images {}x{}",
                     directory.native(), data.train->shape().height, data.train->shape().width,
                     data.test->shape().height, data.test->shape().width);
  }
  return data;
}

}  // namespace sgang::engine
