// Builds a vocabulary by joining the commonest two neighbouring pieces, again and again. Every tie
// is broken by the text alone, since a checkpoint's embeddings go by the ids.

#include <algorithm>
#include <queue>

#include "engine/data/wordpiece.h"
#include "engine/data/words.h"

namespace sgang::engine {
namespace {

using Counts = std::unordered_map<std::string, int64_t>;
using Ranking = std::vector<std::pair<std::string, int64_t>>;

// The commonest first. It empties `counts`.
Ranking commonest(Counts& counts, size_t most) {
  Ranking ranking(counts.begin(), counts.end());
  counts.clear();
  std::ranges::sort(ranking, [](const auto& a, const auto& b) {
    return std::tie(b.second, a.first) < std::tie(a.second, b.first);
  });
  ranking.resize(std::min(ranking.size(), most));
  return ranking;
}

// The rarest are forgotten whenever there are too many, which bounds the memory.
Ranking count_words(const std::vector<fs::path>& files, const BertConfig& bert) {
  constexpr size_t kept = 1 << 18;
  Counts counts;
  std::string key;
  const WordReader reader(bert);
  for (const fs::path& path : files) {
    reader.read(path, [&](std::string_view word, bool is_token) {
      if (is_token) return;
      ++counts[key.assign(word)];
      if (counts.size() < 3 * kept) return;
      for (auto& entry : commonest(counts, kept)) counts.insert(std::move(entry));
    });
  }
  return commonest(counts, kept);
}

std::vector<std::string> characters_of(std::string_view word) {
  std::vector<std::string> pieces;
  for (size_t at = 0; at < word.size(); at += character_size(word[at])) {
    pieces.emplace_back(at == 0 ? "" : continuation) += word.substr(at, character_size(word[at]));
  }
  return pieces;
}

class PieceJoiner {
 public:
  PieceJoiner(const Ranking& words, size_t size) : size_(size) {
    for (const std::string_view token : special_tokens) id_for(std::string(token));
    Counts characters;
    for (const auto& [word, count] : words) {
      for (const std::string& piece : characters_of(word)) characters[piece] += count;
    }
    for (const auto& entry : commonest(characters, size - tokens_.size())) id_for(entry.first);
    if (tokens_.size() == size_) return;
    for (const auto& [text, count] : words) {
      Word& word = words_.emplace_back(Word{.count = count});
      for (const std::string& piece : characters_of(text)) word.pieces.push_back(ids_.at(piece));
      for (size_t i = 1; i < word.pieces.size(); ++i) {
        note(word.pieces[i - 1], word.pieces[i], words_.size() - 1);
      }
    }
  }

  std::vector<std::string> finish() {
    while (tokens_.size() < size_) {
      for (const uint64_t key : std::exchange(risen_, {})) {
        pairs_[key].risen = false;
        queue_.emplace(pairs_[key].count, ~key);
      }
      if (queue_.empty() || queue_.top().first < 2) break;
      const auto [count, inverse] = queue_.top();
      queue_.pop();
      // A count that fell is corrected only when it comes to the top.
      if (const int64_t now = pairs_[~inverse].count; now != count) {
        queue_.emplace(now, inverse);
      } else {
        join_pair(~inverse);
      }
    }
    return std::move(tokens_);
  }

 private:
  struct Word {
    std::vector<uint32_t> pieces;
    int64_t count = 0;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<uint32_t> words;  // that hold it, or once did
    bool risen = false;
  };

  static uint64_t key_of(uint32_t left, uint32_t right) { return uint64_t{left} << 32 | right; }

  uint32_t id_for(const std::string& token) {
    const auto [entry, added] = ids_.emplace(token, tokens_.size());
    if (added) tokens_.push_back(token);
    return entry->second;
  }

  void note(uint32_t left, uint32_t right, uint32_t word) {
    Pair& pair = pairs_[key_of(left, right)];
    pair.count += words_[word].count;
    if (pair.words.empty() || pair.words.back() != word) pair.words.push_back(word);
    if (!std::exchange(pair.risen, true)) risen_.push_back(key_of(left, right));
  }

  void join_pair(uint64_t key) {
    const auto left = static_cast<uint32_t>(key >> 32);
    const auto right = static_cast<uint32_t>(key);
    const uint32_t joined = id_for(tokens_[left] + tokens_[right].substr(continuation.size()));
    for (const uint32_t index : std::exchange(pairs_[key].words, {})) {
      auto& [pieces, count] = words_[index];
      for (size_t i = 0; i + 1 < pieces.size(); ++i) {
        if (pieces[i] != left || pieces[i + 1] != right) continue;
        if (i > 0) {
          pairs_[key_of(pieces[i - 1], left)].count -= count;
          note(pieces[i - 1], joined, index);
        }
        if (i + 2 < pieces.size()) {
          pairs_[key_of(right, pieces[i + 2])].count -= count;
          note(joined, pieces[i + 2], index);
        }
        pieces[i] = joined;
        pieces.erase(pieces.begin() + static_cast<std::ptrdiff_t>(i + 1));
      }
    }
    pairs_[key].count = 0;
  }

  size_t size_;
  std::vector<std::string> tokens_;
  std::unordered_map<std::string, uint32_t> ids_;
  std::vector<Word> words_;
  std::unordered_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> risen_;
  // With the key inverted, so that of equal counts the earlier pieces win.
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;
};

}  // namespace

std::vector<std::string> build_vocabulary(const std::vector<fs::path>& files,
                                          const BertConfig& bert) {
  return PieceJoiner(count_words(files, bert), bert.vocabulary_size).finish();
}

}  // namespace sgang::engine
