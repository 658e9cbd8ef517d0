// cuBLASLt's matrices are column-major, so it sees each of ours transposed, and computes c' = b' *
// a'.

#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

constexpr uint64_t workspace_bytes = 32 << 20;

void check_lt(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(std::string("cuBLASLt cannot ") + action + ": " + cublasLtGetStatusString(status));
}

// Of `count` matrices that have this shape once any transposition is done.
Owned<cublasLtMatrixLayout_t> layout_of(const Matrices& matrices, DataType type, size_t rows,
                                        size_t columns, size_t count) {
  if (matrices.transposed) std::swap(rows, columns);
  const cudaDataType its_type = type == DataType::float16    ? CUDA_R_16F
                                : type == DataType::bfloat16 ? CUDA_R_16BF
                                                             : CUDA_R_32F;
  cublasLtMatrixLayout_t layout = nullptr;
  check_lt(cublasLtMatrixLayoutCreate(&layout, its_type, columns, rows,
                                      static_cast<int64_t>(matrices.row_step)),
           "describe a matrix");
  const Owned<cublasLtMatrixLayout_t> owned(layout, cublasLtMatrixLayoutDestroy);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check_lt(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
             "describe a batch");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(count));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
      static_cast<int64_t>(count > 1 ? matrices.outer_step : 0));
  return owned;
}

}  // namespace

Products::Products(Compute& compute)
    : compute_(compute), workspace_(compute, workspace_bytes), narrowed_(compute) {
  cublasLtHandle_t handle = nullptr;
  check_lt(cublasLtCreate(&handle), "start");
  handle_ = {handle, cublasLtDestroy};
}

const Products::Plan& Products::plan_for(const Product& product, uint32_t alignment) {
  const auto& [m, n, k, a, b, c, precision, add, inner, outer] = product;
  const std::array<size_t, 14> key{m,
                                   n,
                                   k,
                                   outer,
                                   alignment,
                                   static_cast<size_t>(precision),
                                   a.transposed,
                                   a.row_step,
                                   a.outer_step,
                                   b.transposed,
                                   b.row_step,
                                   b.outer_step,
                                   c.row_step,
                                   c.outer_step};
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;

  cublasLtMatmulDesc_t operation = nullptr;
  check_lt(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
           "describe a product");
  Plan plan{{operation, cublasLtMatmulDescDestroy}};
  const auto transpose = [&](cublasLtMatmulDescAttributes_t which, bool transposed) {
    const int32_t how = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check_lt(cublasLtMatmulDescSetAttribute(operation, which, &how, sizeof how),
             "describe a product");
  };
  transpose(CUBLASLT_MATMUL_DESC_TRANSA, b.transposed);
  transpose(CUBLASLT_MATMUL_DESC_TRANSB, a.transposed);
  plan.a = layout_of(a, precision, m, k, outer);
  plan.b = layout_of(b, precision, k, n, outer);
  plan.c = layout_of(c, DataType::float32, m, n, outer);

  cublasLtMatmulPreference_t preference = nullptr;
  check_lt(cublasLtMatmulPreferenceCreate(&preference), "choose an algorithm");
  const Owned<cublasLtMatmulPreference_t> owned(preference, cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_lt(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
             "choose an algorithm");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(attribute, alignment);
  }
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check_lt(cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation, plan.b.get(), plan.a.get(),
                                          plan.c.get(), plan.c.get(), preference, 1, &best, &found),
           "multiply in this precision on this GPU");
  if (found == 0) throw Error("cuBLASLt cannot multiply in this precision on this GPU");
  plan.algorithm = best.algo;
  return plans_[key] = plan;
}

// One batch for each of the inner matrices, since a batch has only one step.
void Products::multiply(const Product& given) {
  const Product product = given.precision == DataType::float32
                              ? given
                              : narrow_operands(compute_, given, false, narrowed_);
  const float one = 1;
  const float keep = product.add ? 1 : 0;
  for (size_t item = 0; item < product.inner; ++item) {
    // No more than every strategy's buffers have, so that the algorithm, and with it the bits of
    // the result, do not depend on where a unit lies.
    uintptr_t bits = 16;
    const auto start = [&](const Matrices& matrices, DataType type) {
      const char* const first =
          reinterpret_cast<const char*>(matrices.data) + item * matrices.inner_step * size_of(type);
      bits |= reinterpret_cast<uintptr_t>(first) |
              (matrices.row_step | matrices.outer_step) * size_of(type);
      return const_cast<char*>(first);
    };
    const void* const a = start(product.a, product.precision);
    const void* const b = start(product.b, product.precision);
    void* const c = start(product.c, DataType::float32);
    const Plan& plan = plan_for(product, static_cast<uint32_t>(bits & -bits));
    check_lt(cublasLtMatmul(handle_.get(), plan.operation.get(), &one, b, plan.b.get(), a,
                            plan.a.get(), &keep, c, plan.c.get(), c, plan.c.get(), &plan.algorithm,
                            workspace_.data(), workspace_bytes, nullptr),
             "multiply");
  }
}

}  // namespace sgang::cuda
