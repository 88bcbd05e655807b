// Runs one instruction under the register checks.
//
// Compilers copy, pack and compute with uninitialised values that never matter, so holding one is
// no fault. It is tracked byte by byte and reported where it takes effect: in global memory, an
// address, a branch or the operand of a synchronising instruction.

#include "machine/Block.h"

#include <cfenv>

namespace gpusim {

void RegisterFile::reset(const Kernel& kernel) {
  values.resize(kernel.slots);
  states.assign(kernel.slots, {});
  undefinedBytes.resize(kernel.slots);
  for (auto& bytes : undefinedBytes) bytes.fill(0xff);
  for (const auto& [operand, bits] : kernel.constants) {
    for (int lane = 0; lane < warpSize; ++lane) set(operand, lane, bits);
    states[operand.slot].undefined = 0;
  }
}

void Warp::requireDefined(Operand operand, Lanes lanes, const char* use) const {
  const RegisterState& state = registers.states[operand.slot];
  for (const int lane : EachLane{state.undefined & lanes}) {
    if (!registers.undefinedMask(operand, lane)) continue;
    const std::string origin = state.origin
                                   ? format("uninitialised memory read at line %u", state.origin)
                                   : "a register that was never written";
    fail(Rule::Uninitialised, lane, format("%s depends on %s", use, origin.c_str()));
  }
}

void Warp::markUndefined(int result, int lane, uint32_t bytes, uint32_t origin) {
  if (bytes) taints.push_back({instruction->results[result].slot, lane, bytes, origin});
}

void Warp::runHandler() {
  if (instruction->rounding == Rounding::NearestEven) return instruction->run(*this);
  constexpr int hostModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(hostModes[static_cast<int>(instruction->rounding)]);
  instruction->run(*this);
  std::fesetround(FE_TONEAREST);
}

// A byte of a result is uninitialised if it changes with the uninitialised bytes of the sources.
// Trying a few values gives one exact-enough rule for every instruction: `selp` and `and` discard
// what they mask, while a product with zero does not, because the junk may be a NaN.
void Warp::runWithTrialValues() {
  constexpr uint8_t fills[] = {0x00, 0x7b, 0xfa, 0xff};
  using Values = std::array<uint64_t, warpSize>;
  const std::vector<Operand>&sources = instruction->sources, &results = instruction->results;
  std::vector<Values> saved(sources.size()), junk(sources.size());
  std::vector<Values> first(results.size()), changed(results.size());

  uint32_t origin = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    for (const int lane : EachLane{active}) {
      saved[i][lane] = registers.get(sources[i], lane);
      for (const int byte : EachLane{registers.undefinedMask(sources[i], lane)})
        junk[i][lane] |= uint64_t{0xff} << (8 * byte);
      if (junk[i][lane]) origin = std::max(origin, registers.states[sources[i].slot].origin);
    }
  }
  for (size_t trial = 0; trial <= std::size(fills); ++trial) {
    for (size_t i = 0; i < sources.size(); ++i) {
      // One more trial gives each source its own value, so that a - b and a ^ b change too.
      const uint64_t fill =
          0x0101'0101'0101'0101 * uint64_t{fills[trial < std::size(fills) ? trial : i % 4]};
      for (const int lane : EachLane{active})
        registers.set(sources[i], lane, (saved[i][lane] & ~junk[i][lane]) | (fill & junk[i][lane]));
    }
    runHandler();
    for (size_t i = 0; i < results.size(); ++i) {
      for (const int lane : EachLane{active}) {
        const uint64_t value = registers.get(results[i], lane);
        if (trial == 0) first[i][lane] = value;
        changed[i][lane] |= value ^ first[i][lane];
      }
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    for (const int lane : EachLane{active}) {
      uint32_t bytes = 0;
      for (int byte = 0; byte < results[i].bytes; ++byte)
        bytes |= uint32_t{((changed[i][lane] >> (8 * byte)) & 0xff) != 0} << byte;
      markUndefined(static_cast<int>(i), lane, bytes, origin);
    }
  }
}

// NVVM copies the operands of inline assembly even while a wgmma owns them, and ptxas merges the
// copies again. So the destination becomes another name for the source, in every respect.
void Warp::runRename() {
  const Operand to = instruction->results[0], from = instruction->sources[0];
  instruction->run(*this);
  RegisterState state = registers.states[from.slot];
  for (const int lane : EachLane{state.undefined & active})
    registers.undefinedBytes[to.slot][lane] = registers.undefinedBytes[from.slot][lane];
  if (!(state.undefined & active)) state.origin = registers.states[to.slot].origin;
  state.undefined = (state.undefined & active) | (registers.states[to.slot].undefined & ~active);
  state.readAt = state.operandOf = 0;
  registers.states[to.slot] = state;
}

void Warp::failInFlight(const char* action, uint32_t ordinal) const {
  fail(Rule::InFlight, firstLane(active),
       format("this instruction %s of the wgmma at line %d, which has not been awaited", action,
              warpgroup().multiplies[ordinal - 1].line));
}

void Warp::runChecked() {
  const Effect effect = instruction->effect;
  if (effect == Effect::Rename) return runRename();

  Lanes undefined = 0;
  for (const Operand source : instruction->sources) {
    RegisterState& state = registers.states[source.slot];
    if (state.accumulatorOf > wgmma.awaited)
      failInFlight("reads an accumulator", state.accumulatorOf);
    if (effect != Effect::Wgmma) state.readAt = wgmma.fences;
    undefined |= state.undefined;
    if (effect != Effect::Pure && !source.payload && (state.undefined & active))
      requireDefined(source, active, "an address or control operand");
  }
  if (effect == Effect::Pure && (undefined & active))
    runWithTrialValues();
  else
    runHandler();

  for (const Operand result : instruction->results) {
    RegisterState& state = registers.states[result.slot];
    state.undefined &= ~active;
    state.writtenAt = wgmma.fences;
    if (effect == Effect::Wgmma) continue;
    if (state.accumulatorOf > wgmma.awaited)
      failInFlight("writes an accumulator", state.accumulatorOf);
    if (state.operandOf > wgmma.awaited) failInFlight("writes an A register", state.operandOf);
    state.shape = 0;
  }
  for (const Taint& taint : taints) {
    registers.states[taint.slot].undefined |= laneBit(taint.lane);
    registers.states[taint.slot].origin = taint.origin;
    registers.undefinedBytes[taint.slot][taint.lane] = taint.bytes;
  }
  taints.clear();
}

} // namespace gpusim
