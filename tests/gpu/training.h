#pragma once

#include "cuda/api/compute.h"

namespace sgang::test {

// Compares each kernel, product and convolution with the reference's on the same arguments, and
// then whole steps of each model in each precision. Throws Error, naming the first that differs.
void check_training(cuda::Compute& compute);

// The last of those checks, where there is mixed precision: each of BERT's gradients must be near
// its value in fp32, and the same bit for bit in a second run.
void check_mixed_precision(cuda::Compute& compute);

// A line for each model and precision, with the time of a step at the benchmark's sizes.
std::string time_training(cuda::Compute& compute);

}  // namespace sgang::test
