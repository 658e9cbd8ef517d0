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
Owned<cublasLtMatrixLayout_t> layout_of(const Operand& matrices, DataType type, size_t rows,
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
      static_cast<int64_t>(count > 1 ? matrices.batch_step : 0));
  return owned;
}

template <typename T>
void describe(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  check_lt(
      cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<void*>(&value), sizeof(T)),
      "describe a product");
}

}  // namespace

Products::Products(Compute& compute)
    : compute_(compute), workspace_(compute, workspace_bytes), narrowed_(compute) {
  cublasLtHandle_t handle = nullptr;
  check_lt(cublasLtCreate(&handle), "start");
  handle_ = {handle, cublasLtDestroy};
}

const Products::Plan& Products::plan_for(const TypedProduct& product, uint32_t alignment) {
  const auto& [m, n, k, a, b, c, operands, result, bias, add, batch] = product;
  const std::array<size_t, 16> key{m,
                                   n,
                                   k,
                                   batch,
                                   alignment,
                                   static_cast<size_t>(operands),
                                   static_cast<size_t>(result),
                                   bias != nullptr,
                                   a.transposed,
                                   a.row_step,
                                   a.batch_step,
                                   b.transposed,
                                   b.row_step,
                                   b.batch_step,
                                   c.row_step,
                                   c.batch_step};
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;

  cublasLtMatmulDesc_t operation = nullptr;
  check_lt(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
           "describe a product");
  Plan plan{{operation, cublasLtMatmulDescDestroy}};
  describe<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA,
                    b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  describe<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB,
                    a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (bias != nullptr) {
    describe<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    describe(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  plan.a = layout_of(a, operands, m, k, batch);
  plan.b = layout_of(b, operands, k, n, batch);
  plan.c = layout_of(c, result, m, n, batch);

  cublasLtMatmulPreference_t preference = nullptr;
  check_lt(cublasLtMatmulPreferenceCreate(&preference), "choose an algorithm");
  const Owned<cublasLtMatmulPreference_t> owned(preference, cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_lt(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
             "choose an algorithm");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The parts of a split sum are added in fp32, by a kernel of their own.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         static_cast<uint32_t>(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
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

void Products::multiply(const TypedProduct& product) {
  const auto& [m, n, k, a, b, c, operands, result, bias, add, batch] = product;
  // No more than every strategy's buffers have, so that the algorithm, and with it the bits of the
  // result, do not depend on where a unit lies.
  uintptr_t bits = 16;
  for (const auto& [x, type] : {std::pair(a, operands), {b, operands}, {c, result}})
    bits |= reinterpret_cast<uintptr_t>(x.data) | (x.row_step | x.batch_step) * size_of(type);
  const Plan& plan = plan_for(product, static_cast<uint32_t>(bits & -bits));
  if (bias != nullptr) describe(plan.operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  const float one = 1;
  const float keep = add ? 1 : 0;
  check_lt(
      cublasLtMatmul(handle_.get(), plan.operation.get(), &one, b.data, plan.b.get(), a.data,
                     plan.a.get(), &keep, c.data, plan.c.get(), const_cast<void*>(c.data),
                     plan.c.get(), &plan.algorithm, workspace_.data(), workspace_bytes, nullptr),
      "multiply");
}

// A batch has only one step, so it runs along the longer of the two counts.
void Products::multiply(const Product& given) {
  const Product product = given.precision == DataType::float32
                              ? given
                              : narrow_operands(compute_, given, false, narrowed_);
  const bool along_inner = product.inner > product.outer;
  for (size_t item = 0; item < std::min(product.inner, product.outer); ++item) {
    const auto batch_of = [&](const Matrices& x, DataType type) -> Operand {
      const size_t first = item * (along_inner ? x.outer_step : x.inner_step);
      return {reinterpret_cast<const char*>(x.data) + first * size_of(type), x.row_step,
              x.transposed, along_inner ? x.inner_step : x.outer_step};
    };
    multiply({product.m, product.n, product.k, batch_of(product.a, product.precision),
              batch_of(product.b, product.precision), batch_of(product.c, DataType::float32),
              product.precision, DataType::float32, nullptr, product.add,
              std::max(product.inner, product.outer)});
  }
}

}  // namespace sgang::cuda
