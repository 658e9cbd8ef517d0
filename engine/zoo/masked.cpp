// The two ends of a masked language model: the embeddings, and the head that scores what was
// masked.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/model/random.h"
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
    const int32_t* const tokens = index_.upload(index_of(batch));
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
    const int32_t* const sources = index_.data() + rows;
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

  // The tokens, and then Scatter's sources, targets and starts. Nothing attends to padding, so any
  // token may stand for it.
  std::vector<int32_t> index_of(const Batch& batch) {
    std::vector<int32_t> index(batch.labels, batch.labels + batch.size() * shop.sequence);
    std::ranges::replace(index, no_token, 0);
    std::vector<int32_t> sources(index.size());
    std::iota(sources.begin(), sources.end(), 0);
    std::ranges::sort(sources, {}, [&](int32_t row) { return std::pair(index[row], row); });
    std::vector<int32_t> targets;
    std::vector<int32_t> starts;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (i > 0 && index[sources[i]] == targets.back()) continue;
      targets.push_back(index[sources[i]]);
      starts.push_back(static_cast<int32_t>(i));
    }
    starts.push_back(static_cast<int32_t>(sources.size()));
    distinct_ = targets.size();
    for (const auto* part : {&sources, &targets, &starts})
      index.insert(index.end(), part->begin(), part->end());
    return index;
  }

  Encoder encoder_;
  Norm norm_{shop, encoder_.hidden, encoder_.epsilon};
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
    rows_.upload(rows);
    back_.upload(back);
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
  MaskedModel(Workshop& shop, const Masking& masking, Layers layers, Picking& picking)
      : Sequential(shop, std::move(layers), 0, masking.embeddings),
        picking_(picking),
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
      std::ranges::sort(draws);
      const size_t masks = masks_in(draws.size(), share_);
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

  Picking& picking_;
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
  layers.push_back(dense(shop,
                         {{.name = head + "decoder.weight",
                           .shape = {masking.embeddings, hidden},
                           .tied_to = words_name},
                          {.name = head + "bias", .shape = {masking.embeddings}}},
                         Activation::none, picks));
  return std::make_unique<MaskedModel>(shop, masking, std::move(layers), picker);
}

}  // namespace sgang::engine::zoo
