#include "training.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <set>

#include "base/clock.h"
#include "base/error.h"
#include "cuda/api/mixed.h"
#include "reference.h"
#include "solo.h"

namespace sgang::test {
namespace {

// Some of the floats are really integers, and may look like NaN.
bool same(float a, float b) { return cuda::same_bits<uint32_t>(a) == cuda::same_bits<uint32_t>(b); }

// The distance between the two, over the distance that `wanted` has come from `start`.
double error_of(std::span<const float> got, std::span<const float> wanted,
                std::span<const float> start, bool by_size) {
  double wrong = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (!same(got[i], wanted[i])) wrong += std::pow(double{got[i]} - wanted[i], 2);
    if (!same(start[i], wanted[i]))
      size += std::pow(double{wanted[i]} - (by_size ? 0 : start[i]), 2);
  }
  return wrong == 0 ? 0 : std::sqrt(wrong / size);
}

// Does all its work twice, from the same state of memory that both processors can reach.
class Twin final : public cuda::Compute {
 public:
  explicit Twin(cuda::Compute& tested) : tested_(tested) {}

  cuda::Device* device() override { return tested_.device(); }
  cuda::Memory allocate(size_t bytes) override {
    const size_t count = divide_up(bytes, sizeof(float));
    cuda::Memory memory = device() != nullptr ? device()->allocate_pinned(count * sizeof(float))
                                              : reference_.allocate(count * sizeof(float));
    std::memset(memory.get(), 0, count * sizeof(float));
    arrays_.emplace_back(memory, count);
    return memory;
  }
  void copy(void* to, const void* from, size_t bytes) override { reference_.copy(to, from, bytes); }

  void run(const cuda::Kernel& kernel) override {
    seen.insert(kernel.index());
    compare(
        fmt::format("kernel {} of cuda::Kernel", kernel.index()), [&] { reference_.run(kernel); },
        [&] { tested_.run(kernel); });
  }
  void multiply(const cuda::Product& product) override {
    compare(
        fmt::format("the product {}x{}x{} in type {}", product.m, product.n, product.k,
                    static_cast<int>(product.precision)),
        [&] { reference_.multiply(product); }, [&] { tested_.multiply(product); });
  }
  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& shape) override {
    return std::make_unique<Pair>(*this, shape);
  }

  std::set<size_t> seen;

 private:
  struct Pair final : cuda::ConvPool {
    Pair(Twin& owner, const cuda::ConvolutionShape& shape)
        : twin(owner),
          plain(twin.reference_.conv_pool(shape)),
          tested(twin.tested_.conv_pool(shape)) {}

    void both(const char* what, const std::function<void(ConvPool&)>& work) {
      twin.compare(what, [&] { work(*plain); }, [&] { work(*tested); });
    }
    void forward(size_t images, const float* weights, const float* bias, const float* x,
                 float* y) override {
      both("a convolution", [&](ConvPool& on) { on.forward(images, weights, bias, x, y); });
    }
    void backward(size_t images, const float* weights, const float* x, const float* dy,
                  float* dweights, float* dbias, float* dx) override {
      both("a convolution's gradient",
           [&](ConvPool& on) { on.backward(images, weights, x, dy, dweights, dbias, dx); });
    }

    Twin& twin;
    std::unique_ptr<ConvPool> plain;
    std::unique_ptr<ConvPool> tested;
  };

  void compare(const std::string& what, const std::function<void()>& plain,
               const std::function<void()>& tested) {
    std::erase_if(arrays_, [](const auto& array) { return array.first.use_count() == 1; });
    const auto all = [&] {
      std::vector<float> values;
      for (const auto& [memory, count] : arrays_) {
        const auto* const first = static_cast<const float*>(memory.get());
        values.insert(values.end(), first, first + count);
      }
      return values;
    };
    if (device() != nullptr) device()->synchronize(nullptr);
    const std::vector<float> start = all();
    plain();
    const std::vector<float> wanted = all();
    const float* from = start.data();
    for (const auto& [memory, count] : arrays_) {
      std::memcpy(memory.get(), std::exchange(from, from + count), count * sizeof(float));
    }
    tested();
    if (device() != nullptr) device()->synchronize(nullptr);
    const std::vector<float> got = all();
    if (got.empty() || std::memcmp(got.data(), wanted.data(), got.size() * sizeof(float)) == 0)
      return;
    // What is left of a sum that cancels, such as the gradient of the keys' bias, is all rounding.
    const auto close = [](float a, float b) { return same(a, b) || std::abs(a - b) < 1e-7F; };
    if (const double error = error_of(got, wanted, start, true);
        !(error < 1e-4) && !std::ranges::equal(got, wanted, close)) {
      throw Error("{} differs from the reference's by {}", what, error);
    }
  }

  cuda::Compute& tested_;
  Reference reference_;
  std::vector<std::pair<cuda::Memory, size_t>> arrays_;
};

struct Case {
  engine::TrainConfig config;
  engine::SampleShape shape;
  size_t samples;
};

std::vector<Case> in_each_precision(const std::vector<Case>& models) {
  std::vector<Case> cases;
  for (const Case& model : models) {
    for (const auto precision :
         {engine::Precision::fp32, engine::Precision::bf16, engine::Precision::fp16})
      cases.emplace_back(model).config.precision = precision;
  }
  return cases;
}

// Those that no model's step calls. Their results are integers, and must be exact.
void check_surveys(cuda::Compute& compute, cuda::Compute& twin) {
  std::vector<float> values(3 * cuda::Flat::chunk + 5);
  for (size_t i = 0; i < values.size(); ++i) values[i] = engine::uniform(3, i);
  const auto survey = [&](cuda::Compute& on) {
    cuda::Array<float> x(on);
    cuda::Array<int64_t> results(on, 12);
    on.run(cuda::Largest{values.size(), x.upload(values), results.data()});
    on.run(cuda::Squares{values.size(), x.data(), 0.5F, results.data() + 4});
    return results.download(results.size());
  };
  Reference reference;
  if (survey(compute) != survey(reference)) throw Error("the gradient's norm is not exact");
  cuda::Array<float> sum(twin, values.size());
  cuda::Array<float> term(twin);
  twin.run(cuda::Add{values.size(), sum.data(), term.upload(values), 3});
}

// The loss, and then the gradients of a second pass, in which nothing is left over from a first.
// The weights are large enough for attention to be far from even.
std::vector<float> gradients_of(Solo& solo) {
  std::vector<float> weights = solo.weights.download(solo.layout.size());
  for (const auto& [spec, place] : solo.layout.tensors()) {
    const auto spread =
        static_cast<float>(spec.shape.size() == 1 ? 0.3 : 1.5 / std::sqrt(spec.shape[1]));
    for (size_t i = place.first; i < place.first + place.count; ++i)
      weights[i] += spread * engine::uniform(5, i);
  }
  solo.weights.upload(weights);
  solo.train(1);
  const double loss = solo.train();
  std::vector<float> result = solo.gradients.download(solo.layout.size());
  result.push_back(static_cast<float>(loss));
  return result;
}

// Against fp32, in which other layers and other kernels compute the same with the same dropout.
void check_mixed_bert(cuda::Compute& compute, Case tested, size_t words) {
  const auto& [config, shape, samples] = tested;
  Solo exact(compute, config, shape, samples, words);
  const std::vector<float> wanted = gradients_of(exact);
  for (const auto precision : {engine::Precision::bf16, engine::Precision::fp16}) {
    tested.config.precision = precision;
    const std::string what = fmt::format("bert of width {} on {} tokens in {}", config.bert.hidden,
                                         shape.tokens, precision);
    const auto gradients = [&](engine::StrategyKind strategy) {
      tested.config.strategy = strategy;
      Solo solo(compute, tested.config, tested.shape, tested.samples, words);
      return gradients_of(solo);
    };
    const std::vector<float> got = gradients(engine::StrategyKind::allreduce);
    if (!std::ranges::equal(got, gradients(engine::StrategyKind::zero3), same))
      throw Error("{} does not repeat its bits", what);
    const double limit = precision == engine::Precision::bf16 ? 4e-2 : 5e-3;
    if (const double error = std::abs(got.back() / wanted.back() - 1); !(error < limit / 10))
      throw Error("the loss of {} differs from that in fp32 by {}", what, error);
    for (const auto& [spec, place] : exact.layout.tensors()) {
      double wrong = 0;
      double size = 0;
      // The keys' bias has no gradient but rounding, so it is held against the size of the
      // queries'.
      const size_t back = spec.name.ends_with("key.bias")
                              ? divide_up(config.bert.hidden * (config.bert.hidden + 1), 16) * 16
                              : 0;
      for (size_t i = place.first; i < place.first + place.count; ++i) {
        wrong += std::pow(double{got[i]} - wanted[i], 2);
        size += std::pow(wanted[i - back], 2);
      }
      if (const double error = std::sqrt(wrong / size); !(error < limit))
        throw Error("in {}, the gradient of {} differs from that in fp32 by {}", what, spec.name,
                    error);
    }
  }
}

}  // namespace

void check_mixed_precision(cuda::Compute& compute) {
  const auto bert = [](uint64_t heads, uint64_t hidden, uint64_t width, double dropout) {
    return engine::TrainConfig{.model = {engine::ModelKind::bert},
                               .bert = {.layers = 2,
                                        .heads = heads,
                                        .hidden = hidden,
                                        .feed_forward = width,
                                        .dropout = dropout,
                                        .mask = 0.3}};
  };
  check_mixed_bert(compute, {bert(3, 48, 72, 0.1), {.tokens = 13}, 5}, 203);
  // With the feed-forward layers not mixed, and more words than a team is wide.
  check_mixed_bert(compute, {bert(2, 32, 29, 0), {.tokens = 24}, 3}, 4500);
  // BERT-base's sizes, which would take a host too long.
  if (compute.device() != nullptr)
    check_mixed_bert(compute, {bert(12, 768, 3072, 0.1), {.tokens = 512}, 8}, 30522);
  if (!compute.mixed()->can_attend({cuda::DataType::bfloat16, 12, 512, 64}, false))
    throw Error("attention is not fused, for lack of cuDNN's front end or a kernel for this GPU");
}

void check_training(cuda::Compute& compute) {
  Twin twin(compute);
  check_surveys(compute, twin);
  Reference reference;
  for (auto [config, shape, samples] :
       in_each_precision({{{.hidden = {37, 21}}, {9, 11}, 7},
                          {{.model = {engine::ModelKind::cnn}}, {11, 10}, 3},
                          {small_bert(), {.tokens = 13}, 3}})) {
    Solo(twin, config, shape, samples).step();
    config.optimizer = {.type = engine::OptimizerType::sgd, .momentum = 0.9};
    if (config.model.kind == engine::ModelKind::mlp) Solo(twin, config, shape, samples).step();

    Solo tested(compute, config, shape, samples);
    Solo plain(reference, config, shape, samples);
    const size_t size = plain.layout.size();
    const std::vector<float> start = plain.weights.download(size);
    double error = 0;
    for (int step = 0; step < 2; ++step) error += std::abs(tested.step() / plain.step() - 1);
    error += error_of(tested.weights.download(size), plain.weights.download(size), start, false);
    // In 16 bits, a difference in the last place of fp32 may round the other way.
    if (!(error < (config.precision == engine::Precision::fp32 ? 1e-3 : 2e-2))) {
      throw Error("two steps of {} in {} differ from the reference's by {}", config.model.text(),
                  config.precision, error);
    }
  }
  // Largest and Squares are above. Narrow, Pool and Unpool are inside products and convolutions.
  if (const size_t left = std::variant_size_v<cuda::Kernel> - twin.seen.size(); left != 5)
    throw Error("{} kernels were not called", left - 5);
  if (compute.mixed() != nullptr) check_mixed_precision(compute);
}

std::string time_training(cuda::Compute& compute) {
  std::string lines;
  for (const auto& [config, shape, samples] :
       in_each_precision({{{}, {28, 28}, 64},
                          {{.model = {engine::ModelKind::cnn}}, {28, 28}, 64},
                          {{.model = {engine::ModelKind::bert}}, {.tokens = 128}, 8}})) {
    Solo solo(compute, config, shape, samples, config.bert.vocabulary_size);
    solo.step();
    int steps = 0;
    const auto began = Clock::now();
    for (; Clock::now() < began + 1s; ++steps) solo.step();
    solo.weights.download(1);
    lines +=
        fmt::format("{} in {}, batch {}: {} us a step\n", config.model.text(), config.precision,
                    samples, std::lround(1e6 * to_seconds(Clock::now() - began) / steps));
  }
  return lines;
}

}  // namespace sgang::test
