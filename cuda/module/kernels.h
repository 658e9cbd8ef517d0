#pragma once

#include <cuda_runtime_api.h>

#include "cuda/api/elements.h"

namespace sgang::cuda {

// See Device. `count` is not 0.
cudaError_t launch_convert(void* to, DataType to_type, const void* from, DataType from_type,
                           size_t count, double scale, cudaStream_t stream);
cudaError_t launch_reduce(void* into, const void* from, size_t count, DataType type,
                          Reduction reduction, cudaStream_t stream);
// Adds to `sum`.
cudaError_t launch_checksum(uint64_t* sum, const void* data, size_t bytes, cudaStream_t stream);

}  // namespace sgang::cuda
