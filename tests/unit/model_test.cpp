#include <numeric>

#include "engine/model/layout.h"
#include "engine/model/threads.h"
#include "engine/optimizer/optimizer.h"
#include "engine/zoo/zoo.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// A model, plain storage for it, and one random batch.
class Bench final : public engine::Parameters {
 public:
  Bench(const engine::TrainConfig& config, engine::SampleShape shape, size_t samples)
      : model_(engine::zoo::make_model(config, shape)), ids_(samples) {
    layout.initialize(weights.data(), 1);
    Random random(7);
    for (size_t i = 0; i < samples * shape.size(); ++i) inputs_.push_back(random.real());
    for (size_t i = 0; i < samples; ++i) labels_.push_back(random.between(0, 9));
  }

  double train() { return model_->train(batch(), 1, *this).loss; }
  double loss() { return model_->evaluate(batch(), *this).loss; }

  std::span<const engine::TensorView> acquire(size_t unit) override {
    return views_ = layout.views(unit, weights.data(), gradients.data());
  }
  void release(size_t /*unit*/) override { views_.clear(); }
  void gradient_ready(size_t unit) override { ready.push_back(unit); }

 private:
  engine::Batch batch() const { return {ids_, 0, inputs_.data(), labels_.data()}; }

  std::unique_ptr<engine::Model> model_;
  std::vector<uint64_t> ids_;
  std::vector<float> inputs_;
  std::vector<int32_t> labels_;
  std::vector<engine::TensorView> views_;

 public:
  engine::Layout layout{model_->units()};
  std::vector<float> weights = std::vector<float>(layout.size());
  // Not zero, so that a layer that adds where it should overwrite is caught.
  std::vector<float> gradients = std::vector<float>(layout.size(), 9);
  std::vector<size_t> ready;
};

std::string shapes_of(const engine::TrainConfig& config) {
  std::string text;
  const engine::Layout layout(engine::zoo::make_model(config, {28, 28})->units());
  for (const auto& [spec, place] : layout.tensors()) {
    if (!spec.name.ends_with(".weight")) continue;
    for (const uint64_t extent : spec.shape) text += fmt::format("{}x", extent);
    text.back() = ' ';
  }
  return text;
}

}  // namespace

TEST_CASE("the models have the documented shapes") {
  CHECK(shapes_of({}) == "500x784 10x500 ");
  CHECK(shapes_of({.hidden = {30, 20}}) == "30x784 20x30 10x20 ");
  CHECK(shapes_of({.model = "cnn"}) == "32x1x3x3 64x32x3x3 128x1600 10x128 ");
}

TEST_CASE("gradients match finite differences") {
  const auto [name, samples, threads] = GENERATE(table<const char*, size_t, int>(
      {{"mlp", 7, 1}, {"mlp", 1, 1}, {"cnn", 5, 1}, {"cnn", 11, 2}}));
  engine::use_threads(threads);
  Bench bench({.model = name, .hidden = {37, 21}}, {28, 31}, samples);
  bench.train();
  CHECK(bench.ready.size() == bench.layout.unit_count());
  CHECK(std::ranges::is_sorted(bench.ready, std::greater()));

  // Along the gradient itself, which checks its size, and along random directions, which a wrong
  // arrangement of right values fails. Either moves the loss well clear of fp32's rounding.
  Random random(8);
  for (const auto& [spec, place] : bench.layout.tensors()) {
    const std::span<float> weights(&bench.weights[place.first], place.count);
    const std::span<const float> gradient(&bench.gradients[place.first], place.count);
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    REQUIRE(norm > 0);
    for (int trial = 0; trial < 3; ++trial) {
      const std::vector<float> start(weights.begin(), weights.end());
      std::vector<double> direction;
      for (const float value : gradient) {
        direction.push_back(value / norm +
                            (trial == 0 ? 0 : random.real() / std::sqrt(place.count)));
      }
      constexpr double step = 2e-3;
      const auto loss_at = [&](double distance) {
        for (size_t i = 0; i < start.size(); ++i)
          weights[i] = static_cast<float>(start[i] + distance * direction[i]);
        return bench.loss();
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
      engine::OptimizerConfig{.type = "sgd", .lr = 0.1},
      engine::OptimizerConfig{.type = "sgd", .lr = 0.1, .momentum = 0.9, .weight_decay = 0.01},
      engine::OptimizerConfig{.lr = 0.01, .eps = 1e-2, .weight_decay = 0.01});
  constexpr size_t count = 37;
  Random random(9);
  std::vector<float> state(3 * count);
  std::vector<std::array<double, 3>> wanted(count);
  for (int update = 1; update <= 10; ++update) {
    std::vector<float> gradients;
    for (auto& [weight, first, second] : wanted) {
      const double gradient = gradients.emplace_back(random.real()) + config.weight_decay * weight;
      if (config.type == "sgd") {
        weight -= config.lr * (first = config.momentum * first + gradient);
        continue;
      }
      first = config.beta1 * first + (1 - config.beta1) * gradient;
      second = config.beta2 * second + (1 - config.beta2) * gradient * gradient;
      weight -= config.lr * first / (1 - std::pow(config.beta1, update)) /
                (std::sqrt(second / (1 - std::pow(config.beta2, update))) + config.eps);
    }
    engine::Optimizer(config).apply(update, gradients.data(), state.data(), count, count);
  }
  for (size_t i = 0; i < count; ++i) CHECK(state[i] == Approx(wanted[i][0]).margin(1e-6));
}

TEST_CASE("a tied tensor shares its owner's storage") {
  const engine::Unit first{{{.name = "embed", .shape = {3, 2}}}};
  const engine::Layout layout(
      {first,
       {{{.name = "b", .shape = {3}}, {.name = "out", .shape = {3, 2}, .tied_to = "embed"}}}});
  std::vector<float> storage(layout.size());
  CHECK(layout.tensors().size() == 2);
  CHECK(layout.views(1, storage.data(), storage.data())[1].value == storage.data());
  CHECK_THROWS_WITH(engine::Layout({first, {{{.name = "out", .shape = {6}, .tied_to = "embed"}}}}),
                    Contains("ties out to embed"));
}

}  // namespace sgang::test
