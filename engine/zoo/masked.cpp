// The two ends of a masked language model: the embeddings, and the head that scores what was
// masked.

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/model/random.h"
#include "engine/zoo/mixed_decoder.h"
#include "engine/zoo/sequential.h"

namespace sgang::engine::zoo {
namespace {

constexpr const char* words_name = "bert.embeddings.word_embeddings.weight";

class Embeddings final : public FixedLayer {
 public:
  Embeddings(Workshop& workshop, const Encoder& encoder, const Masking& masking)
      : FixedLayer(workshop, 0, workshop.sequence * encoder.hidden), encoder_(encoder) {
    const auto table = [&](const std::string& name, size_t rows) {
      return TensorSpec{.name = name, .shape = {rows, encoder.hidden}, .spread = bert_spread};
    };
    own = unit_of({{table(words_name, masking.embeddings),
                    table("bert.embeddings.position_embeddings.weight", masking.positions),
                    table("bert.embeddings.token_type_embeddings.weight", masking.kinds)},
                   norm_.tensors("bert.embeddings.LayerNorm")});
  }

  void forward(const Batch& batch, Tensors tensors, const float* /*x*/, float* y) override {
    const size_t rows = batch.size() * shop.sequence;
    tokens_.assign(batch.labels, batch.labels + rows);
    // Nothing attends to padding, so any token may stand for it.
    std::ranges::replace(tokens_, no_token, 0);
    const int32_t* const tokens = shop.transfers.upload(uploaded_tokens_, tokens_);
    float* const sum = norm_.input(rows);
    shop.compute.run(cuda::Embed{by_rows(rows, encoder_.hidden), tokens, shop.sequence,
                                 tensors[0].value, tensors[1].value, tensors[2].value, sum});
    norm_.forward(rows, tensors.last(2), sum, y);
    drop(batch, y);
  }

  void backward(const Batch& batch, Tensors tensors, const float* /*x*/, const float* /*y*/,
                float* dy, float* /*dx*/) override {
    cuda::Compute& compute = shop.compute;
    const size_t rows = batch.size() * shop.sequence;
    const size_t hidden = encoder_.hidden;
    drop(batch, dy);
    norm_.backward(rows, tensors.last(2), dy, dy);
    // Room for the most, since to grow it would wait for a GPU.
    index_.reserve(3 * rows + 1);
    const int32_t* const sources = shop.transfers.upload(index_, scatter_index());
    const int32_t* const targets = sources + rows;
    // The head has written its part of the words' gradient.
    compute.run(cuda::Scatter{by_rows(distinct_, hidden), dy, targets, targets + distinct_, sources,
                              tensors[0].gradient});
    for (const size_t table : {1, 2}) {
      compute.run(cuda::Zero{own.tensors[table].shape[0] * hidden, tensors[table].gradient});
    }
    compute.run(cuda::SumColumns{by_columns(batch.size(), outputs(), tensors[1].gradient), dy});
    compute.run(cuda::SumColumns{by_columns(shop.sequence, hidden, tensors[2].gradient),
                                 tensors[1].gradient});
  }

 private:
  void drop(const Batch& batch, float* values) {
    shop.compute.run(cuda::Drop{by_rows(batch.size() * shop.sequence, encoder_.hidden), values,
                                shop.dropout(batch, shop.sequence, site_, encoder_.dropout),
                                values});
  }

  // Scatter's sources, targets and starts, by a counting sort of the rows.
  std::vector<int32_t> scatter_index() {
    std::vector<int32_t> next(own.tensors[0].shape[0]);
    for (const int32_t token : tokens_) ++next[token];
    std::vector<int32_t> index(tokens_.size());
    std::vector<int32_t> starts{0};
    for (size_t token = 0; token < next.size(); ++token) {
      if (next[token] == 0) continue;
      index.push_back(static_cast<int32_t>(token));
      const int32_t start = starts.back();
      starts.push_back(start + std::exchange(next[token], start));
    }
    for (size_t row = 0; row < tokens_.size(); ++row)
      index[next[tokens_[row]]++] = static_cast<int32_t>(row);
    distinct_ = starts.size() - 1;
    index.insert(index.end(), starts.begin(), starts.end());
    return index;
  }

  Encoder encoder_;
  Norm norm_{shop, encoder_.hidden, encoder_.epsilon};
  std::vector<int32_t> tokens_;
  cuda::Array<int32_t> uploaded_tokens_{shop.compute};
  cuda::Array<int32_t> index_{shop.compute};
  size_t distinct_ = 0;
  uint32_t site_ = shop.new_site();
};

// Keeps the rows of the masked tokens, since only they are scored.
class Picking final : public FixedLayer {
 public:
  Picking(Workshop& workshop, size_t hidden, size_t picks)
      : FixedLayer(workshop, workshop.sequence * hidden, picks * hidden),
        hidden_(hidden),
        picks_(picks) {}

  size_t picks() const { return picks_; }
  // picks() for each sample, which are negative where it has fewer.
  void choose(const std::vector<int32_t>& rows) {
    std::vector<int32_t> back(rows.size() / picks_ * shop.sequence, -1);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] >= 0) back[rows[i]] = static_cast<int32_t>(i);
    }
    shop.transfers.upload(rows_, rows);
    shop.transfers.upload(back_, back);
  }

  void forward(const Batch& batch, Tensors /*tensors*/, const float* x, float* y) override {
    shop.compute.run(cuda::Gather{by_rows(batch.size() * picks_, hidden_), x, rows_.data(), y});
  }
  void backward(const Batch& batch, Tensors /*tensors*/, const float* /*x*/, const float* /*y*/,
                float* dy, float* dx) override {
    shop.compute.run(
        cuda::Gather{by_rows(batch.size() * shop.sequence, hidden_), dy, back_.data(), dx});
  }

 private:
  size_t hidden_;
  size_t picks_;
  cuda::Array<int32_t> rows_{shop.compute};
  cuda::Array<int32_t> back_{shop.compute};
};

// Of a sample with this many tokens between [CLS] and [SEP].
size_t masks_in(size_t words, double share) {
  return std::min(words, std::max<size_t>(1, std::lround(share * static_cast<double>(words))));
}

// A sample's loss is the mean over its masked tokens, so it does not depend on the rest of its
// batch.
class MaskedModel final : public Sequential {
 public:
  MaskedModel(Workshop& shop, const Masking& masking, Layers layers, Picking& picking,
              MixedDecoder* decoder)
      : Sequential(shop, std::move(layers), 0, masking.embeddings),
        picking_(picking),
        decoder_(decoder),
        sequence_(shop.sequence),
        share_(masking.share),
        vocabulary_(masking.vocabulary.size()),
        mask_(static_cast<int32_t>(std::ranges::find(masking.vocabulary, "[MASK]") -
                                   masking.vocabulary.begin())) {}

 private:
  // Eight in ten become [MASK], one a random token, and one stays as it is.
  int32_t disguise(int32_t token, uint64_t draw) const {
    if (draw % 10 < 8) return mask_;
    return draw % 10 == 8 ? static_cast<int32_t>(draw / 10 % vocabulary_) : token;
  }

  Targets prepare(Batch& batch) override {
    const size_t picks = picking_.picks();
    Targets targets{std::vector<int32_t>(batch.size() * picks),
                    std::vector<float>(batch.size() * picks)};
    std::vector<int32_t> rows(batch.size() * picks, -1);
    tokens_.assign(batch.labels, batch.labels + batch.size() * sequence_);
    for (size_t sample = 0; sample < batch.size(); ++sample) {
      const uint64_t key =
          derive(derive(derive(batch.seed, "mask"), batch.epoch), batch.ids[sample]);
      std::vector<std::pair<uint64_t, size_t>> draws;
      for (size_t at = 1, length = length_of(batch, sequence_, sample); at + 1 < length; ++at) {
        draws.emplace_back(derive(key, at), sample * sequence_ + at);
      }
      const size_t masks = masks_in(draws.size(), share_);
      const auto chosen = draws.begin() + static_cast<std::ptrdiff_t>(masks);
      std::nth_element(draws.begin(), chosen, draws.end());
      std::sort(draws.begin(), chosen);
      for (size_t i = 0; i < masks; ++i) {
        const auto [draw, row] = draws[i];
        rows[sample * picks + i] = static_cast<int32_t>(row);
        targets.labels[sample * picks + i] = tokens_[row];
        targets.weights[sample * picks + i] = 1 / static_cast<float>(masks);
        tokens_[row] = disguise(tokens_[row], scramble(draw));
      }
    }
    picking_.choose(rows);
    batch.labels = tokens_.data();
    return targets;
  }

  bool hand_over(const cuda::CrossEntropy& loss) override {
    if (decoder_ != nullptr) decoder_->aim_at(loss);
    return decoder_ != nullptr;
  }

  Picking& picking_;
  MixedDecoder* decoder_;  // null unless the last layer is one
  size_t sequence_;
  double share_;
  size_t vocabulary_;
  int32_t mask_;
  std::vector<int32_t> tokens_;
};

}  // namespace

std::unique_ptr<Model> masked_language_model(Workshop& shop, const Encoder& encoder,
                                             const Masking& masking, Layers layers) {
  if (shop.sequence < 3) throw InputError("a masked language model needs text as its data");
  const size_t hidden = encoder.hidden;
  const size_t picks = masks_in(shop.sequence - 2, masking.share);
  layers.insert(layers.begin(), std::make_unique<Embeddings>(shop, encoder, masking));
  auto picking = std::make_unique<Picking>(shop, hidden, picks);
  Picking& picker = *picking;
  layers.push_back(std::move(picking));
  const std::string head = "cls.predictions.";
  layers.push_back(dense(shop, Linear(shop, hidden, hidden).tensors(head + "transform.dense"),
                         Activation::gelu, picks));
  layers.push_back(layer_norm(shop, head + "transform.LayerNorm", hidden, encoder.epsilon, picks));
  const std::vector<TensorSpec> tensors{{.name = head + "decoder.weight",
                                         .shape = {masking.embeddings, hidden},
                                         .tied_to = words_name},
                                        {.name = head + "bias", .shape = {masking.embeddings}}};
  auto mixed =
      shop.can_mix(encoder) ? std::make_unique<MixedDecoder>(shop, tensors, picks) : nullptr;
  MixedDecoder* const decoder = mixed.get();
  layers.push_back(mixed ? std::move(mixed) : dense(shop, tensors, Activation::none, picks));
  return std::make_unique<MaskedModel>(shop, masking, std::move(layers), picker, decoder);
}

}  // namespace sgang::engine::zoo
