// Separate from Spec.cpp, because the CLI needs this function and the library does not export it.
#include "ir/spec/Spec.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc {

Programs parseSpecExpressions(const Spec& spec) {
  TensorTypes types;
  for (const auto& [name, type] : spec.tensors) types[name] = typeOf(elementOf(type));
  Programs programs = parseScoreAndKeep(spec.score, spec.keep, types);
  if (std::ranges::count(programs.tables, kSinks, &Programs::Indexed::name))
    fail<InputError>("an expression reads sinks, which always joins the denominator. To read "
                     "those values, pass them under another name");
  return programs;
}

} // namespace attnc
