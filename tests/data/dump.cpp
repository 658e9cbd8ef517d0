// Prints what the engine makes of some data, for the tests to compare with NumPy and Hugging Face.
//
//     data-dump data=PATH [cache=DIR] [check=1] [ids=3,1] [ahead=5,2] [SETTING=VALUE]...

#include <iostream>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/dataset.h"
#include "engine/pretrained/pretrained.h"

namespace {

using namespace sgang;
using namespace sgang::engine;
using Options = std::map<std::string, std::string>;

std::vector<uint64_t> ids_in(const std::string& list) {
  std::vector<uint64_t> ids;
  for (const std::string& id : split(list, ',')) {
    if (!id.empty()) ids.push_back(std::stoull(id));
  }
  return ids;
}

void print(const char* split, const Dataset& data, const Options& options) {
  const SampleShape shape = data.shape();
  fmt::print("{} {} {} {} {} {} {}\n", split, data.size(), shape.height, shape.width,
             shape.channels, shape.tokens, data.fingerprint());
  std::vector<uint64_t> ids;
  if (options.contains("ids")) {
    ids = ids_in(options.at("ids"));
  } else {
    ids.resize(data.size());
    std::iota(ids.begin(), ids.end(), 0);
  }
  std::vector<float> inputs(ids.size() * shape.size());
  std::vector<int32_t> labels(ids.size() * shape.labels());
  data.read_ahead(ids);
  data.read(ids, inputs.data(), labels.data());
  for (const float value : inputs) fmt::print("{} ", value);
  fmt::print("\n");
  for (const int32_t label : labels) fmt::print("{} ", label);
  fmt::print("\n");
}

void run(const Options& options) {
  const auto get = [&](const char* name, const char* otherwise = "") {
    return options.contains(name) ? options.at(name) : otherwise;
  };
  TrainConfig train{.model = ModelChoice::parse(get("model", "mlp")),
                    .bert = {.sequence = std::stoull(get("sequence", "128")),
                             .vocabulary = get("vocabulary"),
                             .vocabulary_size = std::stoull(get("vocabulary_size", "30522")),
                             .lowercase = get("lowercase", "1") == "1"},
                    .classes = std::stoull(get("classes", "10")),
                    .data = get("data"),
                    .test_data = get("test_data"),
                    .label = get("label")};
  if (options.contains("ignore")) {
    train.ignore = get("ignore").empty() ? std::vector<std::string>() : split(get("ignore"), ',');
  }
  train.literal = options.contains("literal");
  train.bert.pretrained = get("pretrained");
  if (!train.bert.pretrained.empty()) train.bert = with_pretrained_settings(train.bert);
  if (options.contains("check")) {
    fmt::print("{}\n", check_data(train) ? "small" : "large");
    return;
  }
  const Data data = load_data(train, get("cache"), {get("known")});
  if (options.contains("ahead")) {
    // Each line of input is a cue for the next move.
    std::string cue;
    std::cout << "loaded" << '\n' << std::flush;
    std::getline(std::cin, cue);
    data.train->read_ahead(ids_in(get("ahead")));
    std::getline(std::cin, cue);
    return;
  }
  fmt::print("{}\n", join(data.vocabulary, " "));
  fmt::print("{}\n", join(data.classes, "\x1f"));
  print("train", *data.train, options);
  if (data.test) print("test", *data.test, options);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  for (const std::string_view argument : std::span(argv + 1, argc - 1)) {
    const size_t equals = argument.find('=');
    options.emplace(argument.substr(0, equals), argument.substr(equals + 1));
  }
  try {
    run(options);
  } catch (const Error& error) {
    log_line(error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? exit_bad_input : exit_failure;
  }
}
