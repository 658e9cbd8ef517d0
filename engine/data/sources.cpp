#include "engine/data/sources.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_rows.h"

namespace sgang::engine {
namespace {

enum class Split : uint8_t { unnamed, train, validation, test };
enum class Holds : uint8_t { unnamed, inputs, labels };

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

Split split_named(std::string_view word) {
  if (among(word, {"train", "training"})) return Split::train;
  if (among(word, {"val", "valid", "validation", "dev", "eval"})) return Split::validation;
  return among(word, {"test", "testing", "t10k"}) ? Split::test : Split::unnamed;
}

// Their keys, tags and escapes would be learnt as words.
void refuse_markup(const fs::path& path) {
  const fs::path name = lower(path.filename().native());
  const std::string extension = (name.extension() == ".gz" ? name.stem() : name).extension();
  if (among(extension, {".json", ".jsonl", ".ndjson", ".htm", ".html", ".xml", ".rtf"})) {
    throw InputError("{} is not plain text; write the text that it holds to a .txt file",
                     path.native());
  }
}

// What a file's name says of it.
struct NamedFile {
  explicit NamedFile(fs::path file) : path(std::move(file)) {
    std::string name = lower(path.filename().native());
    if (name.ends_with(".gz")) name.resize(name.size() - 3);
    const std::string extension = fs::path(name).extension();
    // Browsers and archivers turn "-idx3" into ".idx3".
    if (name.ends_with("idx3-ubyte") || name.ends_with("idx1-ubyte")) {
      format = DataFormat::idx;
      name.resize(name.size() - std::string_view("idx3-ubyte").size());
    } else {
      if (extension == ".npy") format = DataFormat::npy;
      if (among(extension, {".csv", ".tsv"})) format = DataFormat::csv;
      if (among(extension, {".txt", ".text"})) format = DataFormat::text;
      name.resize(name.size() - extension.size());
    }
    std::ranges::replace_if(name, [](char c) { return c == '_' || c == '.' || c == ' '; }, '-');
    for (const std::string& word : sgang::split(name, '-')) {
      if (paired() && among(word, {"y", "label", "labels", "target", "targets"})) {
        holds = Holds::labels;
      } else if (paired() && among(word, {"x", "input", "inputs", "images", "features", "data"})) {
        if (holds == Holds::unnamed) holds = Holds::inputs;
      } else if (!word.empty()) {
        if (split == Split::unnamed) split = split_named(word);
        rest += word + '-';
      }
    }
  }

  bool paired() const { return format == DataFormat::idx || format == DataFormat::npy; }

  fs::path path;
  std::optional<DataFormat> format;
  Split split = Split::unnamed;
  Holds holds = Holds::unnamed;
  std::string rest;  // the words that the two files of a pair share
};
using NamedFiles = std::vector<NamedFile>;

NamedFiles files_in(const fs::path& directory) {
  if (!Fd(::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC))) {
    throw InputError("cannot open the data directory {}: {}", directory.native(), errno_text());
  }
  NamedFiles files;
  const std::vector<std::string> names = list_directory(directory);
  for (const std::string& name : names) {
    NamedFile file(directory / name);
    const bool unpacked = name.ends_with(".gz") &&
                          std::ranges::binary_search(names, name.substr(0, name.size() - 3)) &&
                          !fs::is_directory(directory / file.path.stem());
    if (!file.format || unpacked || name.starts_with('.') || fs::is_directory(file.path) ||
        among(file.rest, {"readme-", "license-", "vocab-"})) {
      continue;
    }
    // One IDX file under several spellings. The first in order is the usual one.
    if (file.format == DataFormat::idx && std::ranges::any_of(files, [&](const NamedFile& other) {
          return other.format == file.format && other.rest == file.rest &&
                 other.holds == file.holds;
        })) {
      continue;
    }
    files.push_back(std::move(file));
  }
  return files;
}

std::string some_names(const NamedFiles& files) {
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min<size_t>(files.size(), 4); ++i) {
    names.push_back(files[i].path.filename());
  }
  return join(names, ", ") + (files.size() > 4 ? " and more" : "");
}

[[noreturn]] void refuse_lone(const NamedFile& file) {
  const std::string directory = file.path.parent_path();
  if (file.format == DataFormat::idx) {
    throw InputError("{} has no {}{}-ubyte, plain or .gz", directory, file.rest,
                     file.holds == Holds::labels ? "images-idx3" : "labels-idx1");
  }
  throw InputError("{} has no {} for {}; name a pair like x_train.npy and y_train.npy", directory,
                   file.holds == Holds::labels ? "inputs" : "labels",
                   file.path.filename().native());
}

// Of files of one format and one split.
Source source_of(NamedFiles files) {
  Source source{.format = files[0].format.value()};
  if (files[0].paired()) {
    // Beside a file of inputs, an array whose name says nothing is something else.
    if (std::ranges::count(files, Holds::inputs, &NamedFile::holds) > 0) {
      std::erase_if(files, [](const NamedFile& file) { return file.holds == Holds::unnamed; });
    }
    std::ranges::sort(files, {},
                      [](const NamedFile& file) { return std::tie(file.holds, file.path); });
    if (files.back().holds != Holds::labels || files[0].holds == Holds::labels) {
      refuse_lone(files[0]);
    }
  }
  if (source.format != DataFormat::text &&
      (files.size() > (files[0].paired() ? 2 : 1) || files[0].rest != files.back().rest)) {
    throw InputError("{} holds {}, and which to use is unclear; name the file itself",
                     files[0].path.parent_path().native(), some_names(files));
  }
  for (const NamedFile& file : files) source.files.push_back(file.path);
  return source;
}

class Finder {
 public:
  explicit Finder(const TrainConfig& train) : train_(train) {}

  // The first of the `wanted` splits that is there, and the held-out one if there is another.
  Sources find(const fs::path& path, const std::array<Split, 4>& wanted, bool with_test) const {
    refresh_if_missing(path);
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (error) {
      throw InputError("cannot open the data {} {}: {}",
                       path.has_extension() ? "file" : "directory", path.native(), error.message());
    }
    if (!fs::is_directory(status)) return {from_file(path)};
    std::map<Split, NamedFiles> splits;
    for (NamedFile& file : usable_files(path)) splits[file.split].push_back(std::move(file));
    if (splits.empty()) throw_nothing(path);
    const auto chosen = splits.find(
        *std::ranges::find_if(wanted, [&](Split split) { return splits.contains(split); }));
    if (chosen->second[0].format == DataFormat::text && splits.contains(Split::train) &&
        splits.contains(Split::unnamed)) {
      throw InputError(
          "{} holds {} beside {}, and which to train on is unclear; put \"train\" in "
          "the names of all the training files, or of none",
          path.native(), some_names(splits[Split::train]), some_names(splits[Split::unnamed]));
    }
    Sources sources{source_of(chosen->second)};
    for (const Split split : {Split::validation, Split::test}) {
      if (with_test && !sources.test && split != chosen->first && splits.contains(split)) {
        sources.test = source_of(splits[split]);
      }
    }
    return sources;
  }

 private:
  bool suits(DataFormat format) const {
    return train_.has_own_model() ||
           (format == DataFormat::text) == (train_.model.kind == ModelKind::bert);
  }

  [[noreturn]] void refuse_model(const fs::path& path) const {
    if (train_.model.kind == ModelKind::bert) {
      throw InputError("{} is numbers, but bert trains on text in .txt files", path.native());
    }
    throw InputError(
        "{} is text, but {} trains on IDX, .npy or .csv files; if it is a table, end its name in "
        ".csv or .tsv, and for prose set train.model to bert",
        path.native(), train_.model.text());
  }

  [[noreturn]] void throw_nothing(const fs::path& directory) const {
    for (const std::string& name : list_directory(directory)) refuse_archive(directory / name);
    if (train_.model.kind == ModelKind::bert)
      throw InputError("{} has no .txt file", directory.native());
    throw InputError("{} has no train-images-idx3-ubyte, plain or .gz, and no .npy{} file",
                     directory.native(), train_.has_own_model() ? ", .csv or .txt" : " or .csv");
  }

  static void refuse_archive(const fs::path& path) {
    const std::string extension = lower(path.extension().native());
    if (extension == ".npz") {
      throw InputError("{} is an archive of .npy files; unzip it", path.native());
    }
    if (among(extension, {".pkl", ".pickle", ".pt"})) {
      throw InputError("{} is a pickle; write its arrays with numpy.save", path.native());
    }
  }

  // All of one format.
  NamedFiles usable_files(const fs::path& directory) const {
    NamedFiles files = files_in(directory);
    const auto is_idx = [](const NamedFile& file) { return file.format == DataFormat::idx; };
    const auto unsuited = [&](const NamedFile& file) { return !suits(*file.format); };
    // torchvision keeps its files there.
    if (std::ranges::none_of(files, is_idx) && fs::is_directory(directory / "raw")) {
      if (NamedFiles raw = files_in(directory / "raw"); std::ranges::any_of(raw, is_idx)) {
        files = std::move(raw);
      }
    }
    if (std::ranges::all_of(files, unsuited)) {
      for (const std::string& name : list_directory(directory)) {
        const Split split = split_named(lower(name));
        if (split == Split::unnamed || !fs::is_directory(directory / name)) continue;
        for (NamedFile& file : files_in(directory / name)) {
          files.emplace_back(std::move(file)).split = split;
        }
      }
    }
    std::erase_if(files, [&](const NamedFile& file) {
      std::error_code ignored;
      return !train_.bert.vocabulary.empty() &&
             fs::equivalent(file.path, train_.bert.vocabulary, ignored);
    });
    if (!files.empty() && std::ranges::all_of(files, unsuited)) refuse_model(files[0].path);
    std::erase_if(files, unsuited);
    if (std::ranges::any_of(files, is_idx)) std::erase_if(files, std::not_fn(is_idx));
    // MNIST's own names come before any others for the same purpose.
    for (const std::string_view stem : {"train-", "t10k-"}) {
      const auto is_own = [&](const NamedFile& file) { return is_idx(file) && file.rest == stem; };
      if (std::ranges::none_of(files, is_own)) continue;
      std::erase_if(files, [&](const NamedFile& file) {
        return !is_own(file) && (file.split == Split::train) == (stem == "train-");
      });
    }
    for (const NamedFile& file : files) {
      if (file.format != files[0].format) {
        throw InputError("{} holds data in two formats, {} and {}; name the file to use",
                         directory.native(), files[0].path.filename().native(),
                         file.path.filename().native());
      }
    }
    return files;
  }

  Source from_file(const fs::path& path) const {
    refuse_archive(path);
    NamedFile file(path);
    if (!file.format && train_.model.kind == ModelKind::bert) {
      refuse_markup(path);
      file.format = DataFormat::text;
    }
    if (!file.format) {
      throw InputError(
          "{}: the name does not tell its format; it must end in .npy, .csv, .tsv, "
          ".txt or idx3-ubyte",
          path.native());
    }
    // As Excel saves Unicode Text.
    if (file.format == DataFormat::text && !suits(DataFormat::text) &&
        CsvRows(path).separator() == '\t') {
      file.format = DataFormat::csv;
    }
    if (!suits(*file.format)) refuse_model(path);
    if (!file.paired()) return source_of({file});
    NamedFiles pair = files_in(path.has_parent_path() ? path.parent_path() : ".");
    std::erase_if(pair, [&](const NamedFile& other) {
      return other.format != file.format || other.rest != file.rest ||
             (other.holds == Holds::labels) == (file.holds == Holds::labels);
    });
    pair.push_back(std::move(file));
    return source_of(std::move(pair));
  }

  const TrainConfig& train_;
};

}  // namespace

Sources find_sources(const TrainConfig& train) {
  const Finder finder(train);
  Sources sources =
      finder.find(train.data, {Split::train, Split::unnamed, Split::test, Split::validation},
                  train.test_data.empty());
  if (train.test_data.empty()) return sources;
  sources.test = finder
                     .find(train.test_data,
                           {Split::validation, Split::test, Split::unnamed, Split::train}, false)
                     .train;
  if ((sources.test->format == DataFormat::text) != (sources.train.format == DataFormat::text)) {
    throw InputError("mismatched files: of {} and {}, one is text and the other numbers",
                     sources.train.files[0].native(), sources.test->files[0].native());
  }
  return sources;
}

}  // namespace sgang::engine
