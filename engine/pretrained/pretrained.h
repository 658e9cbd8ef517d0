#pragma once

// BERT as Hugging Face keeps it in a folder. These throw InputError, naming the file.

#include "engine/checkpoint/shard.h"
#include "engine/config/config.h"

namespace sgang::engine {

// With the sizes, the tokenizer and perhaps the dropout of `config.pretrained`.
BertConfig with_pretrained_settings(BertConfig config);
// Fills those of the slices that are weights. Only the head's may be missing; they are left alone.
void read_pretrained(const fs::path& folder, std::span<const checkpoint::Slice> slices);
// Reads no values. Returns the names of the head's weights that are missing.
std::vector<std::string> check_pretrained(const fs::path& folder,
                                          const std::vector<checkpoint::Tensor>& tensors);

// The files that go beside model.safetensors and vocab.txt, by name.
std::map<std::string, std::string> describe_bert(const BertConfig& config,
                                                 const std::vector<std::string>& vocabulary);

}  // namespace sgang::engine
