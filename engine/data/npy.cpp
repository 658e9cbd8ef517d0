#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/numbers.h"

namespace sgang::engine {
namespace {

// A magic string, a version, a length, a Python dictionary of that length, and the values.
class NpyFile {
 public:
  explicit NpyFile(fs::path path) : path_(std::move(path)), file_(open_input(path_)) {
    const uint64_t size = size_of(file_, path_);
    read_header(size);
    parse_type(value_of("descr"));
    parse_shape(value_of("shape"));
    const std::string_view fortran = value_of("fortran_order");
    if (!fortran.starts_with("True") && !fortran.starts_with("False")) refuse_header();
    if (fortran.starts_with("True") &&
        std::ranges::count_if(shape_, [](size_t extent) { return extent > 1; }) > 1) {
      refuse(
          "it is in Fortran order, which scatters each sample over the file; save "
          "numpy.ascontiguousarray(array)");
    }
    if (size - offset_ < bytes_) {
      refuse(fmt::format("truncated: its header promises {} bytes of values, and {} are there",
                         bytes_, size - offset_));
    }
    if (size - offset_ > bytes_)
      refuse("it holds more than the one array that its header promises");
  }

  const std::vector<size_t>& shape() const { return shape_; }
  uint64_t bytes() const { return bytes_; }

  // Of the first `count` samples.
  Rows rows(size_t count) {
    const size_t stride = bytes_ / shape_[0];
    return {std::make_shared<Storage>(std::move(file_), path_, offset_ + count * stride), offset_,
            stride, type_};
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}: {}", path_.native(), cause);
  }
  [[noreturn]] void refuse_shape(std::string_view cause) const {
    std::vector<std::string> extents;
    for (const size_t extent : shape_) extents.push_back(std::to_string(extent));
    refuse(fmt::format("its shape is ({}), {}", join(extents, ", "), cause));
  }

 private:
  [[noreturn]] void refuse_header() const {
    refuse(fmt::format("damaged: its header reads {}", quote(trim(header_))));
  }

  void read_header(uint64_t size) {
    std::string start(std::min<uint64_t>(size, 12), '\0');
    read_at(file_, path_, 0, start.data(), start.size());
    constexpr std::string_view magic = "\x93NUMPY";
    if (start.starts_with("PK")) refuse("it is a .npz archive; unzip it, and name the .npy files");
    if (start.starts_with('\x80')) refuse("it is a pickle; write the array with numpy.save");
    if (!magic.starts_with(start.substr(0, magic.size()))) {
      refuse("not a NumPy file; write the array with numpy.save");
    }
    if (start.size() < 12) refuse("truncated: it ends inside the header");
    const auto byte = [&](size_t at) { return size_t{static_cast<uint8_t>(start[at])}; };
    if (byte(6) < 1 || byte(6) > 3) {
      refuse(fmt::format("its format is version {}, and sgang reads 1 to 3", byte(6)));
    }
    const bool wide = byte(6) > 1;
    const size_t length = byte(8) | byte(9) << 8 | (wide ? byte(10) << 16 | byte(11) << 24 : 0);
    if (length > block_bytes) refuse("damaged: its header is longer than the limit of 1 MiB");
    offset_ = (wide ? 12 : 10) + length;
    if (offset_ > size) refuse("truncated: it ends inside the header");
    header_.resize(length);
    read_at(file_, path_, offset_ - length, header_.data(), length);
    std::ranges::replace(header_, '"', '\'');
  }

  // From the key's value to the end of the header.
  std::string_view value_of(std::string_view key) const {
    const size_t colon = header_.find(':', header_.find(fmt::format("'{}'", key)));
    if (colon == std::string::npos) refuse_header();
    return trim(std::string_view(header_).substr(colon + 1));
  }

  void parse_type(std::string_view text) {
    if (text.starts_with('[')) {
      refuse("it holds records; save numpy.lib.recfunctions.structured_to_unstructured(array)");
    }
    const size_t end = text.find('\'', 1);
    if (!text.starts_with('\'') || end == std::string_view::npos || end < 3) refuse_header();
    const std::string_view name = text.substr(1, end - 1);
    if (name[1] == 'O') refuse("it holds pickled Python objects; save array.astype(numpy.float32)");
    constexpr std::array known{"b1", "i1", "i2", "i4", "i8", "u1",
                               "u2", "u4", "u8", "f2", "f4", "f8"};
    if (std::ranges::find(known, name.substr(1)) == known.end() ||
        name.find_first_of("<>|=") != 0) {
      refuse(fmt::format("its type is {}; save booleans, integers, or floats of up to 64 bits",
                         quote(name)));
    }
    type_ = {name[1], static_cast<size_t>(name[2] - '0'),
             name[0] == (std::endian::native == std::endian::little ? '>' : '<')};
  }

  void parse_shape(std::string_view text) {
    const size_t end = text.find(')');
    if (!text.starts_with('(') || end == std::string_view::npos) refuse_header();
    for (const std::string& part : split(text.substr(1, end - 1), ',')) {
      std::string_view digits = trim(part);
      if (digits.empty()) continue;
      if (digits.ends_with('L')) digits.remove_suffix(1);  // Python 2's long integers
      const auto extent = to_number<size_t>(digits);
      if (!extent) refuse_header();
      shape_.push_back(*extent);
    }
    if (shape_.empty()) refuse("it holds one number, not samples");
    bytes_ = type_.size;
    for (const size_t extent : shape_) {
      if (extent == 0) refuse_shape("so it holds nothing");
      if (extent > most_file_bytes / bytes_) refuse_shape("which is past the limit of 1 PiB");
      bytes_ *= extent;
    }
  }

  fs::path path_;
  Fd file_;
  std::string header_;
  NumberType type_;
  std::vector<size_t> shape_;
  uint64_t offset_ = 0;
  uint64_t bytes_ = 0;
};

SampleShape sample_shape(const NpyFile& inputs) {
  const std::vector<size_t>& shape = inputs.shape();
  if (shape.size() < 2 || shape.size() > 4) {
    inputs.refuse_shape("but inputs are N x D, N x H x W or N x H x W x C");
  }
  if (shape.size() == 4 && shape[1] <= 4 && shape[3] > 4 && shape[2] > 4) {
    inputs.refuse_shape(
        "which looks like channels first; save "
        "numpy.ascontiguousarray(array.transpose(0, 2, 3, 1))");
  }
  const SampleShape sample =
      shape.size() == 2 ? SampleShape{1, shape[1]}
                        : SampleShape{shape[1], shape[2], shape.size() == 4 ? shape[3] : 1};
  if (sample.size() > most_sample_values) {
    inputs.refuse_shape(fmt::format("but a sample may have {} values", most_sample_values));
  }
  return sample;
}

struct NpyPair {
  explicit NpyPair(const Source& source)
      : inputs(source.files[0]), labels(source.files[1]), shape(sample_shape(inputs)) {
    if (labels.shape().size() > 2 || (labels.shape().size() == 2 && labels.shape()[1] != 1)) {
      labels.refuse_shape("but labels are N or N x 1; of one-hot labels, save array.argmax(1)");
    }
    if (size() != labels.shape()[0]) {
      throw InputError("mismatched files: {} holds {} samples, but {} holds {} labels",
                       source.files[0].native(), size(), source.files[1].native(),
                       labels.shape()[0]);
    }
  }

  size_t size() const { return inputs.shape()[0]; }
  Numbers first(size_t count) { return {count, shape, inputs.rows(count), labels.rows(count)}; }

  NpyFile inputs;
  NpyFile labels;
  SampleShape shape;
};

size_t samples_in_a_block(const SampleShape& shape) {
  return std::max<size_t>(1, block_bytes / sizeof(float) / shape.size());
}

uint64_t survey_npy(const Numbers& numbers, const Source& source, size_t classes) {
  const Rows& x = numbers.inputs;
  const Rows& y = numbers.labels;
  std::vector<uint8_t> x_scratch;
  std::vector<uint8_t> y_scratch;
  std::vector<float> values(numbers.shape.size());
  Checksum checksum;
  for (size_t first = 0, count = 0; first < numbers.size; first += count) {
    count = std::min(samples_in_a_block(numbers.shape), numbers.size - first);
    const uint8_t* inputs =
        x.storage->read({x.offset + first * x.stride, count * x.stride}, x_scratch);
    const uint8_t* labels =
        y.storage->read({y.offset + first * y.stride, count * y.stride}, y_scratch);
    for (size_t id = first; id < first + count; ++id, inputs += x.stride, labels += y.stride) {
      decode_inputs(x.type, inputs, values.size(), values.data());
      if (x.type.kind == 'f' &&
          !std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
        throw InputError("{}: sample {} holds NaN, or a value that is infinite as a 32-bit float",
                         source.files[0].native(), id);
      }
      const double label = decode_label(y.type, labels);
      if (const std::string fault = label_fault(label, classes); !fault.empty()) {
        throw InputError("{}: sample {} has the label {}{}", source.files[1].native(), id, label,
                         fault);
      }
      const auto whole = static_cast<int32_t>(label);
      checksum.add(values.data(), values.size() * sizeof(float));
      checksum.add(&whole, sizeof whole);
    }
  }
  return shaped_checksum(checksum.value(), numbers.shape);
}

}  // namespace

DataSummary inspect_npy(const Source& source, size_t classes) {
  NpyPair pair(source);
  survey_npy(pair.first(std::min(pair.size(), samples_in_a_block(pair.shape))), source, classes);
  return {pair.shape, pair.inputs.bytes() + pair.labels.bytes()};
}

std::unique_ptr<Dataset> load_npy(const Source& source, size_t classes, const fs::path& cache) {
  NpyPair pair(source);
  Numbers numbers = pair.first(pair.size());
  numbers.checksum = surveyed(numbers, cache, {"npy", source.files, {std::to_string(classes)}},
                              [&] { return survey_npy(numbers, source, classes); });
  return make_dataset(std::move(numbers));
}

}  // namespace sgang::engine
