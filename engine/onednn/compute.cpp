#include "engine/onednn/compute.h"

#include <map>

#include "engine/cpu/kernels.h"
#include "engine/cpu/threads.h"
#include "engine/onednn/conv_pool.h"
#include "engine/onednn/kernels.h"
#include "engine/onednn/onednn.h"

namespace sgang::engine {
namespace onednn {
namespace {

using cuda::DataType;
using cuda::Matrices;
using cuda::Product;
using Type = dnnl::memory::data_type;

dnnl_dim_t dim(size_t value) { return static_cast<dnnl_dim_t>(value); }

// Elsewhere oneDNN would emulate it, more slowly than fp32.
bool has_bf16() {
  constexpr auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

size_t offset_of(const Matrices& matrices, const Product& product, size_t item) {
  return item % product.inner * matrices.inner_step + item / product.inner * matrices.outer_step;
}

class HostCompute final : public HostKernels {
 public:
  void multiply(const Product& given) override {
    if (given.precision == DataType::float32) return multiply_floats(given);
    if (given.precision == DataType::float16 || !has_bf16()) {
      return multiply_floats(narrow_operands(*this, given, true, narrowed_));
    }
    const Product product = narrow_operands(*this, given, false, narrowed_);
    Call& call = call_for(product, Type::bf16);
    for (size_t item = 0; item < product.inner * product.outer; ++item) {
      const auto at = [&](const Matrices& matrices) {
        return reinterpret_cast<const uint16_t*>(matrices.data) +
               offset_of(matrices, product, item);
      };
      call({at(product.a), at(product.b), product.c.data + offset_of(product.c, product, item)});
    }
  }

  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& shape) override {
    return make_conv_pool(shape);
  }

 private:
  void multiply_floats(const Product& product) {
    const auto& [m, n, k, a, b, c, precision, add, inner, outer] = product;
    // oneDNN repacks its right operand on every call. Where that is the weights, and the batch is
    // much smaller, the transposed product more than pays for transposing its result.
    if (inner * outer == 1 && b.transposed && !a.transposed && !add && m <= 128 &&
        c.row_step == n) {
      const Product swapped{
          n, m, k, {b.data, b.row_step}, {a.data, a.row_step, true}, {swapped_.reserve(m * n), m}};
      call_for(swapped, Type::f32)({b.data, a.data, swapped_.data()});
      return transpose(swapped_.data(), n, m, product.result());
    }
    parallel_for(inner * outer, 1, [&](Share items) {
      for (size_t item = items.first; item < items.first + items.count; ++item)
        sgemm(product, item);
    });
  }

  static void sgemm(const Product& product, size_t item) {
    const auto& [m, n, k, a, b, c, precision, add, inner, outer] = product;
    dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', dim(m), dim(n), dim(k), 1,
                   a.data + offset_of(a, product, item), dim(a.row_step),
                   b.data + offset_of(b, product, item), dim(b.row_step), add ? 1 : 0,
                   product.result() + offset_of(c, product, item), dim(c.row_step)),
        "dnnl_sgemm failed");
  }

  Call& call_for(const Product& product, Type type) {
    const auto& [m, n, k, a, b, c, precision, add, inner, outer] = product;
    const auto [it, added] = calls_.try_emplace({m, n, k, a.row_step, a.transposed, b.row_step,
                                                 b.transposed, c.row_step, add, type == Type::f32});
    if (!added) return it->second;
    const auto layout = [](const Matrices& matrices, size_t rows, size_t columns, Type of) {
      using Dims = dnnl::memory::dims;
      const dnnl_dim_t step = dim(matrices.row_step);
      return dnnl::memory::desc({dim(rows), dim(columns)}, of,
                                matrices.transposed ? Dims{1, step} : Dims{step, 1});
    };
    const auto left = layout(a, m, k, type);
    const auto right = layout(b, k, n, type);
    const auto result = layout(c, m, n, Type::f32);
    dnnl::post_ops after;
    if (add) after.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    return it->second = {dnnl::matmul(plan_product(left, right, result, attributes)),
                         {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, result}}};
  }

  cuda::Array<float> narrowed_{*this};
  cuda::Array<float> swapped_{*this};
  std::map<std::array<size_t, 10>, Call> calls_;
};

}  // namespace
}  // namespace onednn

std::unique_ptr<cuda::Compute> make_host_compute() {
  return std::make_unique<onednn::HostCompute>();
}

}  // namespace sgang::engine
