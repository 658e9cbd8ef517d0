#include "../gpu/mixed_reference.h"
#include "../gpu/reference.h"
#include "../gpu/solo.h"
#include "../gpu/training.h"
#include "engine/cpu/threads.h"
#include "engine/onednn/compute.h"
#include "support/support.h"

namespace sgang::test {
namespace {

std::string shapes_of(const engine::TrainConfig& config) {
  std::string text;
  const auto host = engine::make_host_compute();
  for (const Solo solo(*host, config, {28, 28}, 1);
       const auto& [spec, place] : solo.layout.tensors()) {
    if (!spec.name.ends_with(".weight")) continue;
    for (const uint64_t extent : spec.shape) text += fmt::format("{}x", extent);
    text.back() = ' ';
  }
  return text;
}

// The host's arithmetic, but it adds up columns in another order, as a GPU does, and may leave out
// a kernel.
struct Other final : cuda::Compute {
  cuda::Device* device() override { return nullptr; }
  cuda::Memory allocate(size_t bytes) override { return host->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { host->copy(to, from, bytes); }
  void run(const cuda::Kernel& kernel) override {
    if (careless && std::holds_alternative<cuda::ReluBackward>(kernel)) return;
    const auto* const sum = std::get_if<cuda::SumColumns>(&kernel);
    if (sum == nullptr) return host->run(kernel);
    for (size_t column = 0; column < sum->width; ++column) {
      sum->sums[column] = 0;
      for (size_t row = sum->rows; row-- > 0;) sum->sums[column] += sum->term(row, column);
    }
  }
  void multiply(const cuda::Product& product) override { host->multiply(product); }
  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& shape) override {
    return host->conv_pool(shape);
  }

  std::unique_ptr<cuda::Compute> host = engine::make_host_compute();
  bool careless = false;
};

// It may forget the gain of what attention's dropout keeps, in the backward pass alone.
struct WithMixed final : Reference, MixedReference {
  cuda::MixedCompute* mixed() override { return this; }
  void attend_backward(const cuda::FusedAttention& attention, const void* dcontext,
                       void* dprojections) override {
    cuda::FusedAttention changed = attention;
    if (careless) changed.gain = 1;
    MixedReference::attend_backward(changed, dcontext, dprojections);
  }

  bool careless = false;
};

}  // namespace

TEST_CASE("the host's arithmetic passes the checks that a GPU's must, and a wrong one does not") {
  Other other;
  check_training(other);
  other.careless = true;
  CHECK_THROWS_WITH(check_training(other), Contains("kernel 9 of cuda::Kernel differs"));
}

TEST_CASE("BERT in mixed precision has the gradients that it has in fp32") {
  WithMixed compute;
  check_mixed_precision(compute);
  compute.careless = true;
  CHECK_THROWS_WITH(check_mixed_precision(compute), Contains("differs from that in fp32"));
}

TEST_CASE("the models have the documented shapes") {
  CHECK(shapes_of({}) == "500x784 10x500 ");
  CHECK(shapes_of({.hidden = {30, 20}}) == "30x784 20x30 10x20 ");
  CHECK(shapes_of({.model = {engine::ModelKind::cnn}}) == "32x1x3x3 64x32x3x3 128x1600 10x128 ");
}

TEST_CASE("gradients match finite differences") {
  const auto [name, samples, threads] = GENERATE(table<std::string, size_t, int>(
      {{"mlp", 7, 1}, {"mlp", 1, 1}, {"cnn", 5, 1}, {"cnn", 11, 2}, {"bert", 4, 1}}));
  engine::use_threads(threads);
  const auto host = engine::make_host_compute();
  Solo bench = name == "bert"
                   ? Solo(*host, small_bert(), {.tokens = 13}, samples)
                   : Solo(*host, {.model = engine::ModelChoice::parse(name), .hidden = {37, 21}},
                          {28, 31}, samples);
  // BERT starts with weights so small that some gradients would be lost in rounding.
  for (size_t i = 0; name == "bert" && i < bench.layout.size(); ++i)
    bench.weights.data()[i] += 0.3F * engine::uniform(5, i);
  bench.train();
  const std::vector<float> gradients = bench.gradients.download(bench.layout.size());
  CHECK(bench.ready.size() == bench.layout.unit_count());
  CHECK(std::ranges::is_sorted(bench.ready, std::greater()));

  // Along the gradient itself, which checks its size, and along random directions, which a wrong
  // arrangement of right values fails. Either moves the loss well clear of fp32's rounding.
  Random random(8);
  for (const auto& [spec, place] : bench.layout.tensors()) {
    const std::span<float> weights(bench.weights.data() + place.first, place.count);
    const std::span<const float> gradient(&gradients[place.first], place.count);
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    // Softmax takes no notice of it.
    if (spec.name.ends_with("key.bias")) continue;
    REQUIRE(norm > 0);
    for (int trial = 0; trial < 3; ++trial) {
      const std::vector<float> start(weights.begin(), weights.end());
      std::vector<double> direction;
      for (const float value : gradient) {
        direction.push_back(value / norm +
                            (trial == 0 ? 0 : random.real() / std::sqrt(place.count)));
      }
      // With one sample, a longer one would cross a ReLU's corner.
      const double step = samples == 1 ? 5e-4 : 2e-3;
      const auto loss_at = [&](double distance) {
        for (size_t i = 0; i < start.size(); ++i)
          weights[i] = static_cast<float>(start[i] + distance * direction[i]);
        return bench.train();
      };
      const double measured = (loss_at(step) - loss_at(-step)) / (2 * step);
      std::ranges::copy(start, weights.begin());
      CAPTURE(name, samples, spec.name, trial);
      CHECK(measured ==
            Approx(std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0))
                .margin(0.02 * norm));
    }
  }
  engine::use_threads(1);
}

TEST_CASE("the optimizers follow their textbook formulas") {
  const auto config = GENERATE(
      engine::OptimizerConfig{.type = engine::OptimizerType::sgd, .lr = 0.1},
      engine::OptimizerConfig{
          .type = engine::OptimizerType::sgd, .lr = 0.1, .momentum = 0.9, .weight_decay = 0.01},
      engine::OptimizerConfig{.lr = 0.01, .eps = 1e-2, .weight_decay = 0.01},
      engine::OptimizerConfig{
          .type = engine::OptimizerType::adamw, .lr = 0.01, .weight_decay = 0.5});
  const auto host = engine::make_host_compute();
  constexpr size_t count = 37;
  Random random(9);
  std::vector<float> state(3 * count);
  std::vector<std::array<double, 3>> wanted(count);
  for (unsigned update = 1; update <= 10; ++update) {
    std::vector<float> gradients;
    for (auto& [weight, first, second] : wanted) {
      double gradient = gradients.emplace_back(8 * random.real()) / 8;
      if (config.type == engine::OptimizerType::adamw) {
        weight -= config.lr * config.weight_decay * weight;
      } else {
        gradient += config.weight_decay * weight;
      }
      if (config.type == engine::OptimizerType::sgd) {
        weight -= config.lr * (first = config.momentum * first + gradient);
        continue;
      }
      first = config.beta1 * first + (1 - config.beta1) * gradient;
      second = config.beta2 * second + (1 - config.beta2) * gradient * gradient;
      weight -= config.lr * first / (1 - std::pow(config.beta1, update)) /
                (std::sqrt(second / (1 - std::pow(config.beta2, update))) + config.eps);
    }
    engine::Optimizer(config).apply(*host, {update, config.lr, 0.25F, 0.5F}, gradients.data(),
                                    state.data(), count, &state[count], count);
  }
  for (size_t i = 0; i < count; ++i) CHECK(state[i] == Approx(wanted[i][0]).margin(1e-6));
}

TEST_CASE("a tied tensor shares its owner's storage") {
  const engine::Unit first{{{.name = "embed", .shape = {3, 2}}}};
  const engine::Layout layout(
      {first,
       {{{.name = "b", .shape = {3}}, {.name = "out", .shape = {3, 2}, .tied_to = "embed"}}}});
  CHECK(layout.tensors().size() == 2);
  CHECK(layout.addresses(1)[1].unit == 0);
  CHECK(layout.addresses(1)[1].offset == 0);
  CHECK_THROWS_WITH(engine::Layout({first, {{{.name = "out", .shape = {6}, .tied_to = "embed"}}}}),
                    Contains("ties out to embed"));
}

}  // namespace sgang::test
