#pragma once

// The text of a file as people's editors leave it, before and after the YAML parser sees it.

#include "launcher/yaml/node.h"

namespace sgang::yaml {

// UTF-8 with LF line ends and no byte order mark. Refuses what is not text, or is too large.
std::string normalize(std::string_view bytes, const Location& file);

// Refuses the first line, up to `last_line`, with a typing or pasting mistake that explains a
// syntax error better than the parser can.
void refuse_typos(std::string_view text, int last_line, const Location& file);

// Refuses the value or key at `offset` if it is the end of a number such as 1,024, which YAML cuts
// in two inside brackets or braces.
void refuse_cut_number(std::string_view text, size_t offset, bool is_key, const Location& where);

// Refuses a key that a map has twice, unless both say the same.
void require_repetition(const Node& first, const Node& again);

// Refuses a quote that opens at `offset` and is never closed, which yaml-cpp lets pass.
void refuse_open_quote(std::string_view text, size_t offset, const Location& where);

}  // namespace sgang::yaml
