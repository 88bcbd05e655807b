#include "runtime/storage/KernelVersions.h"

#include <array>

namespace attnc {
namespace {

struct KnownDefect {
  int fixedInRevision;
  bool (*affects)(const KernelKey&);
  std::string_view description;
};

bool hasFloatRemainder(const Program& expression) {
  return expression.text().find("=real rem ") != std::string_view::npos;
}

constexpr auto kKnownDefects = std::to_array<KnownDefect>({
    {2, [](const KernelKey& key) { return key.variant.ragged && key.target.isCuda(); },
     "an out-of-range page id, length or offset is clamped and can read another sequence"},
    {2, [](const KernelKey& key) { return key.variant.hasLeftWindowBound; },
     "NaN or infinity in V before the sliding window can reach the output"},
    {2,
     [](const KernelKey& key) {
       return hasFloatRemainder(key.variant.score) || hasFloatRemainder(key.variant.keep);
     },
     "a floating-point remainder is wrong for large or inexact quotients"},
});

} // namespace

std::string_view findKnownDefect(const KernelKey& key, int compilerRevision) {
  for (const KnownDefect& defect : kKnownDefects)
    if (compilerRevision < defect.fixedInRevision && defect.affects(key)) return defect.description;
  return {};
}

} // namespace attnc
