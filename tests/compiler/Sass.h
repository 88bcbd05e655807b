#pragma once

#include <string>
#include <vector>

namespace attnc::test {

/// Instructions as nvdisasm prints them, without their predicates.
using Instructions = std::vector<std::string>;

/// The innermost loops that hold a tensor-core product, in every kernel of a cubin.
std::vector<Instructions> mainLoopsOf(const std::string& cubin);

} // namespace attnc::test
