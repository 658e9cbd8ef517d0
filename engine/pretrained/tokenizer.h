#pragma once

#include "engine/config/config.h"
#include "engine/pretrained/settings_file.h"

namespace sgang::engine {

// Fills in the vocabulary and how text is cut, as transformers reads them from the folder of
// `model`, its config.json. Refuses any tokenizer but BERT's.
void read_tokenizer(const SettingsFile& model, BertConfig& config);

// The text of tokenizer_config.json.
std::string describe_tokenizer(const BertConfig& config,
                               const std::vector<std::string>& vocabulary);

}  // namespace sgang::engine
