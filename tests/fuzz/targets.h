#pragma once

#include <string>
#include <string_view>
#include <vector>

// An agent's parsers of bytes from another agent. The first byte of an input picks one.
namespace tensorferry::fuzz {

// False if the parser refused the input. It aborts, or a sanitizer does, if anything else goes wrong.
bool parse(std::string_view input);

// Inputs that are accepted, at least one for each parser.
std::vector<std::string> seeds();

}  // namespace tensorferry::fuzz
