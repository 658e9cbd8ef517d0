// The floor of `./dev bench train`: milliseconds for a step's matrix products and convolutions,
// each alone with warm caches in the best form that oneDNN offers, and one pass of Adam.

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/cpu/threads.h"
#include "engine/onednn/compute.h"
#include "engine/onednn/onednn.h"
#include "engine/optimizer/optimizer.h"

namespace {

using namespace sgang;
using dnnl::memory;
using Tag = memory::format_tag;

constexpr int64_t batch = 64;
using sgang::engine::onednn::plan;
const dnnl::engine& cpu = sgang::engine::onednn::cpu();

double fastest(const std::function<void()>& work) {
  double best = 1e9;
  for (const auto end = Clock::now() + 100ms; Clock::now() < end;) {
    const auto start = Clock::now();
    work();
    best = std::min(best, 1e3 * to_seconds(Clock::now() - start));
  }
  return best;
}

double fastest(const dnnl::primitive& primitive,
               std::initializer_list<std::pair<int, memory::desc>> layouts) {
  std::unordered_map<int, memory> arguments;
  for (const auto& [name, layout] : layouts) {
    std::memset((arguments[name] = memory(layout, cpu)).get_data_handle(), 0, layout.get_size());
  }
  dnnl::stream stream(cpu);
  return fastest([&] { primitive.execute(stream, arguments); });
}

memory::desc describe(const memory::dims& shape, Tag tag) {
  return {shape, memory::data_type::f32, tag};
}

double product(int64_t rows, int64_t columns, int64_t k) {
  double best = 1e9;
  for (const auto& [m, n] : {std::pair(rows, columns), {columns, rows}}) {
    const auto a = describe({m, k}, Tag::ab);
    const auto b = describe({k, n}, Tag::ab);
    const auto c = describe({m, n}, Tag::ab);
    best = std::min(best, fastest(dnnl::matmul(plan<dnnl::matmul>(std::tuple(a, b, c))),
                                  {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}}));
    const Floats x(m * k);
    const Floats y(k * n);
    const Floats z(m * n);
    best = std::min(best, fastest([&, m = m, n = n] {
                      dnnl_sgemm('N', 'N', m, n, k, 1, x.data(), k, y.data(), n, 0, z.data(), n);
                    }));
  }
  return best;
}

double dense(int64_t inputs, int64_t outputs, bool first, int64_t rows = batch) {
  return product(rows, outputs, inputs) + product(outputs, inputs, rows) +
         (first ? 0 : product(rows, inputs, outputs));
}

double convolution(int64_t side, int64_t inputs, int64_t outputs, bool first) {
  std::array<double, 3> best{1e9, 1e9, first ? 0 : 1e9};
  for (const auto& [images, tag] : {std::pair(4, Tag::nhwc), {4, Tag::any}, {batch, Tag::any}}) {
    const auto x = describe({images, inputs, side, side}, tag);
    const auto w = describe({outputs, inputs, 3, 3}, Tag::any);
    const auto y = describe({images, outputs, side - 2, side - 2}, tag);
    const auto direct = dnnl::algorithm::convolution_direct;
    const std::tuple settings(direct, x, w, y, memory::dims{1, 1}, memory::dims{0, 0},
                              memory::dims{0, 0});
    const auto ahead = plan<dnnl::convolution_forward>(
        std::tuple_cat(std::tuple(dnnl::prop_kind::forward_training), settings));
    const auto learn = plan<dnnl::convolution_backward_weights>(settings, ahead);
    const auto back = plan<dnnl::convolution_backward_data>(settings, ahead);
    const std::array times{
        fastest(dnnl::convolution_forward(ahead), {{DNNL_ARG_SRC, ahead.src_desc()},
                                                   {DNNL_ARG_WEIGHTS, ahead.weights_desc()},
                                                   {DNNL_ARG_DST, ahead.dst_desc()}}),
        fastest(dnnl::convolution_backward_weights(learn),
                {{DNNL_ARG_SRC, learn.src_desc()},
                 {DNNL_ARG_DIFF_DST, learn.diff_dst_desc()},
                 {DNNL_ARG_DIFF_WEIGHTS, learn.diff_weights_desc()}}),
        fastest(dnnl::convolution_backward_data(back),
                {{DNNL_ARG_DIFF_DST, back.diff_dst_desc()},
                 {DNNL_ARG_WEIGHTS, back.weights_desc()},
                 {DNNL_ARG_DIFF_SRC, back.diff_src_desc()}})};
    for (size_t i = 0; i < best.size(); ++i) best[i] = std::min(best[i], times[i] * batch / images);
  }
  return best[0] + best[1] + best[2];
}

double adam(size_t weights) {
  const Floats state(3 * weights);
  const Floats gradients(weights);
  const engine::Optimizer optimizer({});
  const auto host = engine::make_host_compute();
  return fastest([&] {
    optimizer.apply(*host, {.number = 1, .lr = 1e-3}, gradients.data(), state.data(), weights,
                    state.data() + weights, weights);
  });
}

// 8 samples of 128 tokens, of which 19 are scored. `weights` are the model's.
double bert(int64_t words, size_t weights) {
  constexpr int64_t rows = int64_t{8} * 128;
  constexpr int64_t scored = int64_t{8} * 19;
  const double heads = 8 * 8 * (2 * product(128, 128, 32) + 4 * product(128, 32, 128));
  const double layer = 4 * dense(256, 256, false, rows) + dense(256, 512, false, rows) +
                       dense(512, 256, false, rows) + heads;
  return 6 * layer + dense(256, 256, false, scored) + dense(256, words, false, scored) +
         adam(weights);
}

}  // namespace

int main() {
  engine::use_threads(1);
  fmt::print("{{\"mlp\": {}, \"cnn\": {}, \"bert\": {}}}\n",
             dense(784, 500, true) + dense(500, 10, false) + adam(397'520),
             convolution(26, 1, 32, true) + convolution(12, 32, 64, false) +
                 dense(1600, 128, false) + dense(128, 10, false) + adam(225'040),
             bert(30'522, 11'200'000));
}
