#pragma once

#include "cuda/api/compute.h"

namespace sgang::engine::onednn {

std::unique_ptr<cuda::ConvPool> make_conv_pool(const cuda::ConvolutionShape& shape);

}  // namespace sgang::engine::onednn
