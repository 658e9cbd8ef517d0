#pragma once

// Picks what may be a path or a module's name out of text in any language.

#include <string>
#include <string_view>
#include <vector>

namespace sgang::provenance {

std::vector<std::string> words_of(std::string_view text);
// The words that stand alone between quotes, which is where a program has its paths.
std::vector<std::string> strings_in(std::string text);

// The runs of letters in a name, in lower case.
std::vector<std::string> letters_in(std::string_view name);

}  // namespace sgang::provenance
