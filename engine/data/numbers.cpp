#include "engine/data/numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/pixels.h"

namespace sgang::engine {
namespace {

struct StoredHalf {
  uint16_t bits;

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const float value = magnitude >= 0x7C00 ? std::bit_cast<float>(magnitude << 13 | 0x7F800000)
                        : magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                            : std::bit_cast<float>((magnitude << 13) + (112 << 23));
    return (bits & 0x8000U) != 0 ? -value : value;
  }
  explicit operator double() const { return static_cast<float>(*this); }
};

template <typename Stored, typename Out>
void decode_as(bool swapped, const uint8_t* bytes, size_t count, Out* out) {
  for (size_t i = 0; i < count; ++i) {
    std::array<uint8_t, sizeof(Stored)> one{};
    std::memcpy(one.data(), bytes + i * one.size(), one.size());
    if (swapped) std::ranges::reverse(one);
    out[i] = static_cast<Out>(std::bit_cast<Stored>(one));
  }
}

template <typename Out>
void decode_numbers(NumberType type, const uint8_t* bytes, size_t count, Out* out) {
  using Decoder = void (*)(bool, const uint8_t*, size_t, Out*);
  using BySize = std::array<Decoder, 4>;
  static constexpr BySize floats{nullptr, decode_as<StoredHalf>, decode_as<float>,
                                 decode_as<double>};
  static constexpr BySize integers{decode_as<int8_t>, decode_as<int16_t>, decode_as<int32_t>,
                                   decode_as<int64_t>};
  static constexpr BySize naturals{decode_as<uint8_t>, decode_as<uint16_t>, decode_as<uint32_t>,
                                   decode_as<uint64_t>};
  const BySize& decoders = type.kind == 'f' ? floats : type.kind == 'i' ? integers : naturals;
  decoders[std::countr_zero(type.size)](type.swapped, bytes, count, out);
}

class NumberDataset final : public Dataset {
 public:
  explicit NumberDataset(Numbers numbers) : numbers_(std::move(numbers)) {}

  size_t size() const override { return numbers_.size; }
  SampleShape shape() const override { return numbers_.shape; }
  std::string fingerprint() const override {
    return fmt::format("{} samples with checksum {:016x}", size(), numbers_.checksum);
  }

  void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const override {
    const size_t values = shape().size();
    const Rows& x = numbers_.inputs;
    const Rows& y = numbers_.labels;
    std::vector<uint8_t> scratch;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (i + 1 < ids.size() && x.storage->in_memory()) {
        // Shuffled samples are far apart, where the processor cannot guess the next.
        const uint8_t* const next = x.storage->read(row(x, ids[i + 1]), scratch);
        for (size_t line = 0; line < std::min<size_t>(x.stride, 4096); line += 64) {
          __builtin_prefetch(next + line);
        }
      }
      const uint8_t* const sample = x.storage->read(row(x, ids[i]), scratch);
      decode_inputs(x.type, sample, values, inputs + i * values);
      const uint8_t* const label = x.storage == y.storage
                                       ? sample + (y.offset - x.offset)
                                       : y.storage->read(row(y, ids[i]), scratch);
      const auto stored = static_cast<int32_t>(decode_label(y.type, label));
      labels[i] = numbers_.classes.empty() ? stored : numbers_.classes.at(stored);
    }
  }

  void read_ahead(std::span<const uint64_t> ids) const override {
    const auto ask = [&](const Rows& rows) {
      if (rows.storage->in_memory()) return;
      std::vector<Storage::Range> ranges;
      for (const uint64_t id : ids) ranges.push_back(row(rows, id));
      rows.storage->read_ahead(std::move(ranges));
    };
    ask(numbers_.inputs);
    if (numbers_.labels.storage != numbers_.inputs.storage) ask(numbers_.labels);
  }

 private:
  static Storage::Range row(const Rows& rows, uint64_t id) {
    return {rows.offset + id * rows.stride, rows.stride};
  }

  Numbers numbers_;
};

}  // namespace

void decode_inputs(NumberType type, const uint8_t* bytes, size_t count, float* out) {
  if (type.kind == 'u' && type.size == 1) {
    scale_pixels(bytes, count, out);
  } else if (type.kind == 'f' && type.size == sizeof(float) && !type.swapped) {
    std::memcpy(out, bytes, count * sizeof(float));
  } else {
    decode_numbers(type, bytes, count, out);
  }
}

double decode_label(NumberType type, const uint8_t* bytes) {
  double label = 0;
  decode_numbers(type, bytes, 1, &label);
  return label;
}

std::string label_fault(double label, size_t classes) {
  if (label != std::floor(label)) return ", which is not a whole number";
  if (label < 0) return ", but classes count from 0";
  if (label >= static_cast<double>(classes)) {
    return fmt::format(", but train.classes is {}", classes);
  }
  return {};
}

uint64_t shaped_checksum(uint64_t samples, const SampleShape& shape) {
  const std::array<uint64_t, 3> extents{shape.height, shape.width, shape.channels};
  return XXH3_64bits_withSeed(extents.data(), sizeof extents, samples);
}

uint64_t surveyed(const Numbers& numbers, const fs::path& cache, const CacheKey& key,
                  const std::function<uint64_t()>& survey) {
  if (numbers.inputs.storage->in_memory()) return survey();
  const CacheEntry entry =
      cached(cache, key, [&](EntryWriter&) { return Notes{std::to_string(survey())}; });
  return to_number<uint64_t>(entry.notes.at(0)).value();
}

std::unique_ptr<Dataset> make_dataset(Numbers numbers) {
  return std::make_unique<NumberDataset>(std::move(numbers));
}

}  // namespace sgang::engine
