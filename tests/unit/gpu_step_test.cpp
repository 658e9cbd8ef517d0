// What a step of BERT-base asks of a GPU, counted on a stand-in that computes nothing.

#include <sys/mman.h>

#include <map>

#include "../comm/host_device.h"
#include "../comm/unconnected.h"
#include "../gpu/solo.h"
#include "cuda/api/mixed.h"
#include "engine/strategy/strategy.h"
#include "support/support.h"

namespace sgang::test {
namespace {

struct Tally {
  size_t launches = 0;
  size_t full_waits = 0;  // for all that is queued, which leaves the GPU idle
  size_t side_waits = 0;
  size_t launches_behind_wait = 0;  // what the GPU had yet to do when the last side wait ended
  size_t allocations = 0;
  size_t host_bytes = 0;
  size_t device_bytes = 0;  // with each operand read or written once
};

template <typename Form, typename... Forms>
constexpr bool among = (std::is_same_v<Form, Forms> || ...);

// What a kernel reads and writes.
template <typename Form>
size_t bytes_of(const Form& kernel) {
  using namespace cuda;
  if constexpr (among<Form, MixedCrossEntropy>) return kernel.rows * kernel.padded * 6;
  const size_t values = kernel.rows * kernel.width;
  if (among<Form, MarkKept, SumProjections, SumPadded>) return 2 * values;
  if (among<Form, Zero, SumColumns, MixedGelu>) return 4 * values;
  if (among<Form, Round, Narrow, MixedGeluBackward>) return 6 * values;
  if (among<Form, Gather, Drop, SumProducts, Activate, Embed>) return 8 * values;
  if (among<Form, MixedNormalize>) return 14 * values;
  return (among<Form, Adam> ? 28 : 12) * values;
}

class CountingGpu final : public cuda::Compute, public cuda::MixedCompute, public HostDevice {
 public:
  cuda::Device* device() override { return this; }
  cuda::MixedCompute* mixed() override { return this; }
  // Addresses alone.
  cuda::Memory allocate(size_t bytes) override {
    ++tally.allocations;
    held += bytes;
    void* const memory =
        ::mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return {memory, [this, bytes](void* data) {
              ::munmap(data, bytes + 1);
              held -= bytes;
            }};
  }
  cuda::Memory allocate_pinned(size_t bytes) override {
    ++tally.allocations;
    return HostDevice::allocate(bytes);
  }

  void copy(void* /*to*/, const void* /*from*/, size_t bytes) override {
    tally.host_bytes += bytes;
    ++tally.full_waits;
  }
  void copy(void* /*to*/, const void* /*from*/, size_t bytes, void* /*stream*/) override {
    tally.host_bytes += bytes;
  }
  void record(const cuda::Event& event, void* /*stream*/) override {
    recorded_[event.get()] = tally.launches;
  }
  void hold(void* /*stream*/, const cuda::Event& event) override {
    awaited_ = recorded_[event.get()];
  }
  void synchronize(void* stream) override {
    ++(stream == nullptr ? tally.full_waits : tally.side_waits);
    tally.launches_behind_wait = tally.launches - awaited_;
  }

  void run(const cuda::Kernel& kernel) override { count_kernel(kernel); }
  void run(const cuda::MixedKernel& kernel, cuda::DataType /*type*/) override {
    count_kernel(kernel);
  }
  // As cuda/module/products.cpp does it.
  void multiply(const cuda::Product& product) override {
    if (product.precision != cuda::DataType::float32)
      narrow_operands(*this, product, false, narrowed_);
    for (size_t item = 0; item < std::min(product.inner, product.outer); ++item) {
      multiply({.m = product.m,
                .n = product.n,
                .k = product.k,
                .operands = product.precision,
                .add = product.add,
                .batch = std::max(product.inner, product.outer)});
    }
  }
  void multiply(const cuda::TypedProduct& product) override {
    const auto& [m, n, k, a, b, c, operands, result, bias, add, batch] = product;
    launch(batch * ((m + n) * k * size_of(operands) + m * n * size_of(result) * (add ? 2 : 1)));
  }
  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& /*shape*/) override {
    throw cuda::Error("the stand-in has no convolutions");
  }

  bool can_attend(const cuda::AttentionShape& /*shape*/, bool /*drops*/) override { return fuses; }
  void attend(const cuda::FusedAttention& attention) override { count_attention(attention, 4); }
  void attend_backward(const cuda::FusedAttention& attention, const void* /*dcontext*/,
                       void* /*dprojections*/) override {
    count_attention(attention, 8);
  }

  Tally tally;
  size_t held = 0;
  bool fuses = true;

 private:
  void launch(size_t bytes) {
    ++tally.launches;
    tally.device_bytes += bytes;
  }
  template <typename Variant>
  void count_kernel(const Variant& kernel) {
    launch(std::visit([](const auto& each) { return bytes_of(each); }, kernel));
  }
  void count_attention(const cuda::FusedAttention& attention, size_t matrices) {
    const cuda::AttentionShape& shape = attention.shape;
    const size_t mask = attention.kept != nullptr ? shape.heads * shape.padded() : 0;
    launch(2 * attention.samples * shape.sequence * (matrices * shape.hidden() + mask));
  }

  cuda::Array<float> narrowed_{static_cast<cuda::Compute&>(*this)};
  std::map<void*, size_t> recorded_;
  size_t awaited_ = 0;
};

struct Counted {
  Tally step;  // the third
  size_t held;
};

Counted count_bert_base(engine::StrategyKind kind, bool fuses) {
  constexpr size_t samples = 32;
  constexpr size_t words = 30522;
  constexpr engine::SampleShape shape{.tokens = 512};
  const engine::TrainConfig config{
      .model = {engine::ModelKind::bert},
      .bert = {.layers = 12, .heads = 12, .hidden = 768, .feed_forward = 3072},
      .optimizer = {.type = engine::OptimizerType::adamw},
      .precision = engine::Precision::bf16,
      .strategy = kind};
  CountingGpu gpu;
  gpu.fuses = fuses;
  const auto zoo = engine::zoo::open(gpu, config, shape, numbered_words(words));
  const auto model = engine::zoo::make_model(*zoo, config);
  Unconnected communicator(1, 0);
  const auto strategy = engine::make_strategy(config, model->units(), {gpu, gpu});
  strategy->enter(communicator);
  std::vector<uint64_t> ids(samples);
  std::vector<int32_t> tokens(samples * shape.tokens);
  for (uint64_t step = 1; step <= 3; ++step) {
    for (size_t i = 0; i < samples; ++i) {
      ids[i] = step * (samples + 1) + i;
      make_up_sample(ids[i], shape, words, nullptr, &tokens[i * shape.tokens]);
    }
    gpu.tally = {};
    strategy->begin(samples);
    model->train({ids, 0, nullptr, tokens.data(), 1, true}, 1, *strategy);
    strategy->reduce();
    strategy->commit({.number = step, .lr = 1e-4});
  }
  return {gpu.tally, gpu.held};
}

}  // namespace

TEST_CASE("a step of BERT-base keeps a GPU busy, with few launches and little traffic") {
  const auto [step, held] = count_bert_base(engine::StrategyKind::allreduce, true);
  CHECK(step.full_waits == 0);
  CHECK(step.allocations == 0);
  // For the loss, with the backward pass queued.
  CHECK(step.side_waits == 1);
  CHECK(step.launches_behind_wait > step.launches / 2);
  CHECK(step.launches <= 490);
  CHECK(step.host_bytes < 350'000);
  CHECK(step.device_bytes < 53'000'000'000);
  CHECK(held < 9'000'000'000);

  const Counted unfused = count_bert_base(engine::StrategyKind::allreduce, false);
  CHECK(unfused.step.full_waits == 0);
  CHECK(unfused.step.launches > 3 * step.launches);
  CHECK(unfused.step.device_bytes > 2 * step.device_bytes);
}

}  // namespace sgang::test
