#pragma once

#include "machine/Lanes.h"
#include "ptx/Syntax.h"

#include <new>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace gpusim {

class Warp;

/// A register of the decoded kernel. A slot holds 32 bits for each lane, and a 64-bit register
/// takes two. Literals, addresses of variables and special registers get slots too.
struct Operand {
  uint32_t slot = 0;
  uint8_t bytes = 4;
  bool negated = false;
  /// The instruction only carries this value, so it may be uninitialised.
  bool payload = false;

  bool wide() const { return bytes == 8; }
};

/// A small closure. There are hundreds, and std::function would double the time to compile them.
class Handler {
public:
  Handler() = default;
  template <class F>
    requires(!std::is_same_v<F, Handler>)
  Handler(F function) {
    static_assert(sizeof(F) <= sizeof(closure) && std::is_trivially_copyable_v<F>);
    new (closure) F(function);
    call = [](const void* stored, Warp& warp) { (*static_cast<const F*>(stored))(warp); };
  }
  void operator()(Warp& warp) const { call(closure, warp); }

private:
  void (*call)(const void*, Warp&) = nullptr;
  alignas(8) unsigned char closure[56] = {};
};

/// How the warp checks an instruction's registers; see Registers.cpp.
enum class Effect : uint8_t {
  Pure,     ///< The results depend on the sources alone.
  Rename,   ///< A plain `mov`, which ptxas may remove.
  External, ///< Touches memory, control flow or other threads.
  Wgmma,    ///< Keeps its registers after it is issued.
};

/// Which lanes must reach an instruction before it runs.
enum class Gather : uint8_t {
  None,
  Named,     ///< Those in the member mask, which is the last source.
  Surviving, ///< All that have not exited.
  All,       ///< All 32.
};

struct Instruction {
  Handler run;
  Effect effect = Effect::External;
  Gather gather = Gather::None;
  Rounding rounding = Rounding::NearestEven;
  /// bar.warp.sync, which lanes may reach at different places.
  bool meetsAnywhere = false;
  std::optional<Operand> guard;
  std::vector<Operand> results;
  std::vector<Operand> sources;
  std::vector<int> targets;
  int line = 0;
  std::string opcode;
  std::string text;
};

/// What a thread can learn about its place in the launch.
struct ThreadPlace {
  std::array<uint32_t, 3> thread, blockSize, block, gridSize;
  uint32_t linearThread, sm, sms, dynamicShared;
};

struct Kernel {
  struct Parameter {
    uint32_t offset, bytes;
  };
  struct Constant {
    Operand operand;
    uint64_t bits;
  };
  struct Special {
    Operand operand;
    uint32_t (*value)(const ThreadPlace&, int axis);
    int axis;
  };

  std::string name;
  LaunchBounds bounds;
  std::vector<Parameter> parameters;
  uint32_t parameterBytes = 0;
  uint32_t staticShared = 0; ///< With the padding that aligns the dynamic part.
  uint32_t localBytes = 0;
  uint32_t slots = 0;
  std::vector<Constant> constants;
  std::vector<Special> specials;
  std::vector<Instruction> code;

  /// Registers per thread at entry, or 0 where only ptxas can tell.
  int entryRegisters() const;
};

/// Where the other state spaces appear among generic addresses.
inline constexpr uint64_t windowBytes = uint64_t{1} << 32;
constexpr uint64_t windowOf(Space space) {
  if (space == Space::Global || space == Space::Generic) return 0;
  return (0x1000 + static_cast<uint64_t>(space)) * windowBytes;
}

} // namespace gpusim
