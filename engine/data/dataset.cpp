#include "engine/data/dataset.h"

#include <future>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/reader.h"
#include "engine/data/storage.h"

namespace sgang::engine {
namespace {

std::string shape_text(const SampleShape& shape) {
  return fmt::format("{}x{}{}", shape.height, shape.width,
                     shape.channels == 1 ? "" : fmt::format("x{}", shape.channels));
}

void require_same_shape(const Sources& sources, const SampleShape& train, const SampleShape& test) {
  if (train == test) return;
  const std::string files =
      fmt::format("mismatched files {} and {}", sources.train.files[0].native(),
                  sources.test->files[0].native());
  if (sources.train.format != DataFormat::idx && train.height == 1 && test.height == 1 &&
      train.width != test.width) {
    throw InputError("{}: beside its label, a training sample has {} values and a test sample {}",
                     files, train.width, test.width);
  }
  throw InputError("{}: training images are {}, test images {}", files, shape_text(train),
                   shape_text(test));
}

// Of text or a table. Once they pass `limit`, the rest are not counted.
uint64_t unpacked_bytes(const Source& source, uint64_t limit) {
  uint64_t bytes = 0;
  for (const fs::path& path : source.files) {
    if (bytes > limit) break;
    FileReader reader(path);
    const uint64_t stored = size_of(open_input(path), path);
    if (!reader.gzipped() || stored > limit) {
      bytes += stored;
      continue;
    }
    std::vector<char> block(64 << 10);
    for (size_t got = 1; got != 0 && bytes <= limit; bytes += got) {
      got = reader.read(block.data(), block.size());
    }
  }
  return bytes;
}

Data load_numbers(const Sources& sources, const TrainConfig& train, const fs::path& cache,
                  Guessing guessing) {
  TrainingTable table{guessing};
  const auto load = [&](const Source& source, bool is_test) {
    if (source.format == DataFormat::idx) return load_idx_pair(source, train.classes, cache);
    if (source.format == DataFormat::npy) return load_npy(source, train.classes, cache);
    return load_csv(source, train, is_test, table, cache);
  };
  // Inflating is most of a small job's start, so test images that fit in memory get a thread.
  std::future<std::unique_ptr<Dataset>> test_images;
  if (sources.test && sources.test->format == DataFormat::idx) {
    test_images = std::async(std::launch::async, [&] {
      return inspect_idx(*sources.test).bytes <= most_held_bytes ? load(*sources.test, true)
                                                                 : nullptr;
    });
  }
  Data data{load(sources.train, false)};
  data.classes = table.reading.classes;
  if (table.layout) {
    data.label = table.layout->column_text(table.layout->label);
    data.remark = table.layout->left_out();
  }
  if (sources.test) {
    if (test_images.valid()) data.test = test_images.get();
    if (!data.test) data.test = load(*sources.test, true);
    require_same_shape(sources, data.train->shape(), data.test->shape());
  }
  return data;
}

bool check_files(const Sources& sources, const TrainConfig& train, Guessing guessing) {
  constexpr uint64_t small_numbers = uint64_t{256} << 20;
  constexpr uint64_t small_table = uint64_t{64} << 20;
  constexpr uint64_t small_text = uint64_t{16} << 20;
  if (sources.train.format == DataFormat::text) {
    inspect_text(sources, train.bert);
    return unpacked_bytes(sources.train, small_text) +
               (sources.test ? unpacked_bytes(*sources.test, small_text) : 0) <=
           small_text;
  }
  uint64_t numbers = 0;
  uint64_t tables = 0;
  TrainingTable table{guessing};
  const auto shape_of = [&](const Source& source, bool is_test) {
    const DataSummary summary = source.format == DataFormat::idx ? inspect_idx(source)
                                : source.format == DataFormat::npy
                                    ? inspect_npy(source, train.classes)
                                    : inspect_csv(source, train, is_test, table);
    numbers += summary.bytes;
    if (source.format == DataFormat::csv) tables += unpacked_bytes(source, small_table);
    return summary.shape;
  };
  const SampleShape shape = shape_of(sources.train, false);
  if (sources.test) require_same_shape(sources, shape, shape_of(*sources.test, true));
  return numbers <= small_numbers && tables <= small_table;
}

Guessing guessing_of(const TrainConfig& train) {
  return train.literal ? Guessing::header : Guessing::all;
}

bool may_reread(const Sources& sources, const TrainConfig& train, const KnownData& known) {
  return !known.fingerprint.empty() && !train.ignore &&
         (sources.train.format == DataFormat::csv ||
          (sources.test && sources.test->format == DataFormat::csv));
}

// A run keeps the samples that it began with, though they would now be guessed otherwise.
std::optional<Data> load_as_known(const Sources& sources, const TrainConfig& train,
                                  const fs::path& cache, const KnownData& known) {
  for (const Guessing guessing : {Guessing::header, Guessing::none}) {
    try {
      Data data = load_numbers(sources, train, cache, guessing);
      if (data.train->fingerprint() != known.fingerprint) continue;
      data.remark = fmt::format("the table is read literally, as it was for the checkpoint{}{}",
                                data.remark.empty() ? "" : "; ", data.remark);
      return data;
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace

Data load_data(const TrainConfig& train, const fs::path& cache, const KnownData& known) {
  const Sources sources = find_sources(train);
  if (sources.train.format == DataFormat::text) return load_text(sources, train.bert, cache);
  if (!may_reread(sources, train, known))
    return load_numbers(sources, train, cache, guessing_of(train));
  Data data;
  try {
    data = load_numbers(sources, train, cache, guessing_of(train));
  } catch (const InputError&) {
    if (auto same = load_as_known(sources, train, cache, known)) return std::move(*same);
    throw;
  }
  if (data.train->fingerprint() != known.fingerprint ||
      !(join(data.classes, "\n") + '\n').starts_with(known.classes)) {
    if (auto same = load_as_known(sources, train, cache, known)) return std::move(*same);
  }
  return data;
}

bool check_data(const TrainConfig& train, const KnownData& known) {
  const Sources sources = find_sources(train);
  try {
    return check_files(sources, train, guessing_of(train));
  } catch (const InputError&) {
    if (!may_reread(sources, train, known)) throw;
    // Only the whole load can tell how the checkpoint's table was read.
    for (const Guessing guessing : {Guessing::header, Guessing::none}) {
      try {
        return check_files(sources, train, guessing);
      } catch (const InputError&) {
        continue;
      }
    }
    throw;
  }
}

Data load_idx(const fs::path& directory, size_t classes) {
  return load_data({.classes = classes, .data = directory}, {});
}

}  // namespace sgang::engine
