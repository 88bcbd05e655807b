#include "tests/compiler/Sass.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"

#include <fstream>
#include <stdexcept>

using llvm::StringRef;

namespace attnc::test {
namespace {

std::string disassemble(const std::string& cubin) {
  llvm::SmallString<128> input, output;
  if (llvm::sys::fs::createTemporaryFile("attnc", "cubin", input) ||
      llvm::sys::fs::createTemporaryFile("attnc", "sass", output))
    throw std::runtime_error("cannot make a temporary file");
  const llvm::FileRemover removeInput(input), removeOutput(output);
  std::ofstream(input.c_str(), std::ios::binary) << cubin;
  if (llvm::sys::ExecuteAndWait(ATTNC_NVDISASM, {"nvdisasm", "--print-code", input}, std::nullopt,
                                {std::nullopt, output.str(), std::nullopt}) != 0)
    throw std::runtime_error(ATTNC_NVDISASM " failed. pip's nvidia-cuda-nvdisasm provides it");
  return (*llvm::MemoryBuffer::getFile(output))->getBuffer().str();
}

/// Reads lines such as `.L_x_7:` and `/*0a30*/  @!P0 BRA `(.L_x_7) ;`.
void addMainLoops(StringRef kernel, std::vector<Instructions>& loops) {
  Instructions code;
  llvm::StringMap<size_t> labels;
  for (StringRef line : llvm::split(kernel, '\n')) {
    line = line.trim();
    if (line.consume_back(":")) labels[line] = code.size();
    if (!line.starts_with("/*")) continue;
    line = line.split("*/").second.ltrim();
    code.emplace_back(line.starts_with("@") ? line.split(' ').second : line);
  }
  // After the last exit come the slow paths of waits. They jump back, but close no loop.
  while (!code.empty() && !code.back().starts_with("EXIT")) code.pop_back();

  size_t lastEnd = 0;
  for (size_t end = 1; end <= code.size(); ++end) {
    const StringRef branch = code[end - 1];
    if (!branch.starts_with("BRA")) continue;
    const size_t begin = labels.lookup(branch.split('(').second.split(')').first);
    if (begin >= end || begin < lastEnd) continue;
    Instructions loop(code.begin() + begin, code.begin() + end);
    const auto isProduct = [](StringRef text) {
      return text.starts_with("HGMMA") || text.starts_with("HMMA");
    };
    if (llvm::none_of(loop, isProduct)) continue;
    loops.push_back(std::move(loop));
    lastEnd = end;
  }
}

} // namespace

std::vector<Instructions> mainLoopsOf(const std::string& cubin) {
  const std::string sass = disassemble(cubin);
  std::vector<Instructions> loops;
  for (const StringRef kernel : llvm::split(sass, "\n.text.")) addMainLoops(kernel, loops);
  return loops;
}

} // namespace attnc::test
