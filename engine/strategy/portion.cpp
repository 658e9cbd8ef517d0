#include "engine/strategy/portion.h"

#include <algorithm>

#include "base/fault.h"

namespace sgang::engine {

void Portion::assign(const std::vector<Share>& runs, float* whole) {
  runs_ = runs;
  whole_ = whole;
  packed_.clear();
  pieces_.clear();
  size_ = 0;
  const auto end_of = [](Share share) { return share.first + share.count; };
  const auto& tensors = layout_.tensors();
  for (const Share run : runs) {
    auto tensor = std::ranges::upper_bound(
        tensors, run.first, {}, [&](const Layout::Tensor& each) { return end_of(each.place); });
    for (; run.count > 0 && tensor != tensors.end() && tensor->place.first < end_of(run);
         ++tensor) {
      const size_t first = std::max(run.first, tensor->place.first);
      const size_t end = std::min(end_of(run), end_of(tensor->place));
      pieces_.push_back({&*tensor, {first, end - first}, size_ + first - run.first});
    }
    packed_.push_back({size_, run.count});
    size_ += run.count;
  }
  join_pieces();
  storage_.clear();
  storage_.reserve(size_ * (optimizer_.slots().size() + (whole != nullptr ? 0 : 1)));
}

// A GPU takes longer to start a kernel than to update a bias.
void Portion::join_pieces() {
  stretches_.clear();
  for (const Piece& piece : pieces_) {
    Piece* const last = stretches_.empty() ? nullptr : &stretches_.back();
    if (compute_.device() != nullptr && last != nullptr &&
        last->tensor->spec.trained == piece.tensor->spec.trained &&
        last->place.first + last->place.count == piece.place.first &&
        last->packed + last->place.count == piece.packed) {
      last->place.count += piece.place.count;
    } else {
      stretches_.push_back(piece);
    }
  }
}

float* Portion::weights_of(size_t first, size_t packed) const {
  return whole_ != nullptr ? whole_ + first : storage_.data() + packed;
}

float* Portion::weights(size_t run) const {
  return weights_of(runs_[run].first, packed_[run].first);
}

std::vector<checkpoint::Tensor> Portion::tensors() const {
  std::vector<checkpoint::Tensor> result;
  const auto add = [&](const std::string& prefix) {
    for (const auto& [spec, place] : layout_.tensors())
      result.push_back({prefix + spec.name, spec.shape});
  };
  add(std::string(checkpoint::weights_prefix));
  for (const std::string& slot : optimizer_.slots()) add(slot + "/");
  return result;
}

std::vector<checkpoint::Slice> Portion::slices() const {
  std::vector<checkpoint::Slice> result;
  const auto add = [&](const std::string& prefix, float* slot) {
    for (const auto& [tensor, place, packed] : pieces_) {
      result.push_back(
          {{prefix + tensor->spec.name, tensor->spec.shape},
           place.first - tensor->place.first,
           {slot != nullptr ? slot + packed : weights_of(place.first, packed), place.count}});
    }
  };
  add(std::string(checkpoint::weights_prefix), nullptr);
  const std::vector<std::string> names = optimizer_.slots();
  for (size_t i = 0; i < names.size(); ++i) add(names[i] + "/", slots() + i * size_);
  return result;
}

void Portion::load(uint64_t seed,
                   const std::function<void(std::span<const checkpoint::Slice>)>& change) {
  const std::vector<checkpoint::Slice> own = slices();
  std::vector<checkpoint::Slice> near = own;
  std::vector<std::vector<float>> copies;
  for (size_t i = 0; i < near.size(); ++i) {
    std::span<float>& values = near[i].values;
    if (compute_.device() != nullptr) values = copies.emplace_back(values.size());
    if (i < pieces_.size()) {
      initialize(pieces_[i].tensor->spec, seed, near[i].first, values);
    } else {
      std::ranges::fill(values, 0.0F);
    }
  }
  change(near);
  for (size_t i = 0; i < copies.size(); ++i) {
    compute_.copy(own[i].values.data(), copies[i].data(), own[i].values.size_bytes());
  }
}

void Portion::apply(const Update& update, Gradients gradients) {
  for (const Piece& piece : stretches_) {
    float* const weights = weights_of(piece.place.first, piece.packed);
    const float* const gradient = gradient_of(piece, gradients);
    if (piece.tensor->spec.trained) {
      float* const first_slot = storage_.size() > 0 ? slots() + piece.packed : nullptr;
      optimizer_.apply(compute_, update, gradient, weights, piece.place.count, first_slot, size_);
    } else {
      compute_.run(cuda::Add{piece.place.count, weights, gradient, update.unscale});
    }
    fault_point("step.updating");
  }
}

std::vector<int64_t> Portion::survey(
    size_t width, const std::function<cuda::Kernel(const Piece&, int64_t*)>& make) {
  results_.reserve(width * (size_ / cuda::Flat::chunk + pieces_.size()));
  size_t count = 0;
  for (const Piece& piece : stretches_) {
    if (!piece.tensor->spec.trained) continue;
    compute_.run(make(piece, results_.data() + count));
    count += width * cuda::Flat(piece.place.count).rows;
  }
  return results_.download(count);
}

int64_t Portion::largest(Gradients gradients) {
  const std::vector<int64_t> rows = survey(1, [&](const Piece& piece, int64_t* results) {
    return cuda::Largest{piece.place.count, gradient_of(piece, gradients), results};
  });
  return rows.empty() ? 0 : std::ranges::max(rows);
}

std::array<int64_t, 2> Portion::squares(Gradients gradients, float scale) {
  const std::vector<int64_t> rows = survey(2, [&](const Piece& piece, int64_t* results) {
    return cuda::Squares{piece.place.count, gradient_of(piece, gradients), scale, results};
  });
  std::array<int64_t, 2> sums{};
  for (size_t i = 0; i < rows.size(); ++i) sums[i % 2] += rows[i];
  return sums;
}

}  // namespace sgang::engine
