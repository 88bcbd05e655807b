// Dropout's random state, and a host implementation of the kernels' dropout mask.
#include "runtime/call/RandomState.h"

#include "ir/kernel/Philox.h"
#include "ir/spec/Spec.h"
#include "runtime/call/Tensor.h"
#include "support/StringUtils.h"

#include <unistd.h>

#include <cmath>
#include <cstring>

namespace attnc {
namespace {

/// Reads system entropy on every call, so that forked workers get different seeds.
uint64_t generateSeed() {
  uint64_t seed = 0;
  if (getentropy(&seed, sizeof seed) != 0)
    fail<SystemError>("cannot draw a seed for dropout: ", std::strerror(errno));
  return seed;
}

void checkAddresses(const RandomState& state) {
  if (!state.seedAt != !state.offsetAt)
    fail<InputError>("random has the address of its ", state.seedAt ? "seed" : "offset",
                     " alone, but needs both addresses or neither");
  for (const void* address : {state.seedAt, state.offsetAt})
    if (reinterpret_cast<uintptr_t>(address) % sizeof(uint64_t) != 0)
      fail<InputError>("random has the address ", address, ", but needs a multiple of 8");
}

philox::Pair<uint32_t> splitIntoWords(uint64_t value) {
  return {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)};
}

Tensor validateKeepMask(const DLTensor* provided, const Sizes& origin) {
  const Tensor keep = Tensor::from("keep", provided);
  if (keep.element != DataType::Bool || keep.gpu >= 0)
    fail<InputError>("keep has dtype ", nameOf(keep.element), " and is on ", keep.formatDevice(),
                     ", but must be bool and on cpu");
  for (int dim = 0; dim < ATTNC_MAX_RANK; ++dim)
    if (origin[dim] < 0 || origin[dim] > kMaxSize - keep.shape[dim])
      fail<InputError>("origin is ", formatTuple(origin), " and keep has shape ",
                       keep.formatShape(), ", but positions must be from 0 to ", kMaxSize - 1);
  keep.checkAddress();
  keep.checkWritable();
  return keep;
}

} // namespace

int64_t getDropoutThreshold(double probability) { return std::llround(probability * 65536); }

RandomState chooseRandomState(const Spec& spec, const std::optional<RandomState>& provided,
                              Direction direction) {
  if (provided) {
    checkAddresses(*provided);
    return *provided;
  }
  if (spec.seed || spec.dropout == 0) return {.seed = spec.seed.value_or(0)};
  if (direction != Direction::Forward)
    fail<InputError>("random is missing, but dropout is ", spec.dropout,
                     " and the spec has no seed. Pass the random state that the forward used");
  return {.seed = generateSeed()};
}

RandomState readOnHost(const RandomState& state) {
  return state.seedAt ? RandomState{*state.seedAt, *state.offsetAt + state.offset} : state;
}

void dropoutMask(const Spec& spec, const std::optional<RandomState>& random, const DLTensor* keep,
                 const Sizes& origin) {
  validate(spec);
  const RandomState state = chooseRandomState(spec, random, Direction::Backward);
  if (state.seedAt)
    fail<InputError>("random has addresses, but reading the mask needs its seed and offset");
  const Tensor mask = validateKeepMask(keep, origin);
  if (mask.empty()) return;

  const int64_t threshold = getDropoutThreshold(spec.dropout);
  const auto& [batches, heads, queries, keys] = mask.shape;
  for (int64_t b = 0; b < batches; ++b) {
    for (int64_t h = 0; h < heads; ++h) {
      const auto stream = philox::createHeadStream<uint32_t>(
          splitIntoWords(state.seed), splitIntoWords(state.offset), origin[kBatch] + b,
          origin[kHeads] + h);
      auto* const head = reinterpret_cast<uint8_t*>(mask.address) + b * mask.strides[kBatch] +
                         h * mask.strides[kHeads];
      for (int64_t i = 0; i < queries; ++i)
        for (int64_t j = 0; j < keys; ++j)
          head[i * mask.strides[kLength] + j * mask.strides[kWidth]] =
              philox::generateRandomValue(stream, origin[kLength] + i, origin[kWidth] + j) >=
              threshold;
    }
  }
}

} // namespace attnc
