// Random values for a fragment. A thread has 8 elements of each 16x16 block: the output of one
// Philox call or, if transposed, half the output of each of two. In that case the lane of the
// adjacent row needs the other halves, so each lane makes one call and they exchange halves by a
// shuffle.

#include "passes/nvidia/distribute/Lowerings.h"
#include "passes/utils/PhiloxWord.h"

using namespace mlir;

namespace attnc {
namespace {

/// A thread's random values for one block, indexed by row, column group and column: [2][2][2].
using RandomValues = std::array<IntValue, 8>;

RandomValues generateBlock(const philox::Words<PhiloxWord>& stream, IntValue row, IntValue column) {
  const auto words = philox::generateAtPosition<PhiloxWord>(stream, {row}, {column});
  RandomValues values;
  for (int n = 0; n < 8; ++n) {
    const IntValue word = words[philox::getOutputWordIndex(n / 4 * 8, n / 2 % 2 * 8)].bits;
    values[n] = n % 2 ? word / 65536 : word % 65536;
  }
  return values;
}

RandomValues generateTransposedBlock(ThreadBuilder& thread, const philox::Words<PhiloxWord>& stream,
                                     IntValue row, IntValue column) {
  const IntValue isEven = (row % 2).equals(0);
  const auto words = philox::generateAtPosition<PhiloxWord>(stream, {column + row % 2}, {row});
  const IntValue lowSelector = thread.i32(0x5410), highSelector = thread.i32(0x7632);
  RandomValues values;
  for (int rowGroup : {0, 1}) {
    auto selectHalves = [&](IntValue selector) {
      return thread(thread.ptx({"pick_bytes", "prmt.b32 $r, $0, $1, $2;", "", /*pure=*/true},
                               {words[philox::getOutputWordIndex(0, rowGroup * 8)].bits,
                                words[philox::getOutputWordIndex(8, rowGroup * 8)].bits, selector},
                               thread.getI32Type()));
    };
    const IntValue local = selectHalves(isEven.select(lowSelector, highSelector));
    const IntValue received =
        thread(thread.shuffleXor(selectHalves(isEven.select(highSelector, lowSelector)), 4));
    for (int odd : {0, 1}) {
      const IntValue pair = odd ? isEven.select(received, local) : isEven.select(local, received);
      values[rowGroup * 4 + odd] = pair % 65536;
      values[rowGroup * 4 + 2 + odd] = pair / 65536;
    }
  }
  return values;
}

} // namespace

void lower(ThreadBuilder& thread, tile::RandomOp random) {
  const FragmentLayout fragment = thread.getFragmentLayout(random);
  const auto stream = toPhiloxWords(thread, random.getStream());
  Value result = thread.allocateTile(random);
  thread.buildUnrolledLoop(fragment.rows / 2, "strip", [&](IntValue strip) {
    const IntValue row = thread(random.getRow()) + thread.getTileRow(fragment, strip * 2);
    thread.buildUnrolledLoop(fragment.columns / 4, "block", [&](IntValue block) {
      const IntValue column =
          thread(random.getColumn()) + thread.getTileColumn(fragment, block * 4);
      const RandomValues values = random.getTransposed()
                                      ? generateTransposedBlock(thread, stream, row, column)
                                      : generateBlock(stream, row, column);
      for (int n = 0; n < 8; ++n)
        thread.set(result, fragment.getRegisterIndex(strip * 2 + n / 4, block * 4 + n % 4),
                   values[n]);
    });
  });
}

} // namespace attnc
