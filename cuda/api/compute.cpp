#include "cuda/api/compute.h"

namespace sgang::cuda {

Product narrow_operands(Compute& compute, Product product, bool widened, Array<float>& room) {
  struct Stored {
    size_t height, width;
    // Tensor cores want rows that start on 16 bytes.
    size_t row_step() const { return (width + 7) / 8 * 8; }
  };
  const auto stored = [](const Matrices& matrices, size_t rows, size_t columns) {
    return matrices.transposed ? Stored{columns, rows} : Stored{rows, columns};
  };
  const size_t count = product.inner * product.outer;
  const auto floats = [&](Stored shape) {
    return (count * shape.height * shape.row_step() / (widened ? 1 : 2) + 63) / 64 * 64;
  };
  const auto copy = [&](Matrices& x, Stored shape, float* into) {
    const size_t step = shape.row_step();
    compute.run(Narrow{{count * shape.height, static_cast<uint32_t>(shape.width)},
                       x.data,
                       shape.height,
                       product.inner,
                       x.row_step,
                       x.inner_step,
                       x.outer_step,
                       product.precision,
                       widened,
                       into,
                       step});
    x = {into, step, x.transposed, shape.height * step, product.inner * shape.height * step};
  };
  const Stored a = stored(product.a, product.m, product.k);
  const Stored b = stored(product.b, product.k, product.n);
  room.reserve(floats(a) + floats(b));
  copy(product.a, a, room.data());
  copy(product.b, b, room.data() + floats(a));
  return product;
}

}  // namespace sgang::cuda
