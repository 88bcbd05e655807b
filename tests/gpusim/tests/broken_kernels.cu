// Each kernel is correct when BROKEN is 0, and breaks one rule when it is 1.
// `out` is 1024 uninitialised words, `in` holds 0 to 1023, and `map` has boxes of 64 x 64 halves.

#include "device.cuh"

#define BOUNDED_KERNEL(name, ...)                                                                  \
  extern "C" __global__ __VA_ARGS__ void name(int* out, const int* in,                             \
                                              const __grid_constant__ TensorMap map)
#define KERNEL(name) BOUNDED_KERNEL(name)
#define ME static_cast<int>(threadIdx.x)

constexpr int tileWords = 2048, tileBytes = 4 * tileWords;
extern __shared__ __align__(1024) int tile[];
DEVICE u64* barrier() { return reinterpret_cast<u64*>(tile + tileWords); }

DEVICE void startBarrier(int count) {
  if (ME == 0) {
    init(barrier(), count);
    initFence();
  }
  __syncthreads();
}
DEVICE void startLoad(const TensorMap& map, int bytes = tileBytes) {
  if (ME != 0) return;
  expectBytes(barrier(), bytes);
  loadTile(tile, &map, 0, 0, barrier());
}
DEVICE void clearTile(bool fence = true, int words = tileWords) {
  for (int i = ME; i < words; i += blockDim.x) tile[i] = 0;
  if (fence) proxyFence();
  __syncthreads();
}
DEVICE void startMultiply(float (&d)[4], int offsetOfB = 0) {
  pin(d);
  wgmmaFence();
  wgmma(d, descriptor(tile), descriptor(tile + offsetOfB));
  wgmmaCommit();
}
DEVICE void finishMultiply(float (&d)[4], int* out) {
  wgmmaWait<0>();
  pin(d);
  out[ME] = d[0];
}

KERNEL(global_overrun) { out[ME] = in[1024 - 128 + BROKEN + ME]; }
KERNEL(shared_overrun) { tile[tileWords + 16 - 128 + BROKEN + ME] = 1; }
KERNEL(local_overrun) {
  int table[8];
  for (int i = 0; i < 8; ++i) table[i] = in[i];
  out[ME] = table[in[7 + BROKEN]];
}
KERNEL(copy_overrun) {
  if (ME == 0) copyAsync(tile, in + 1024, BROKEN ? 4 : 0);
}

KERNEL(misaligned_vector) {
  reinterpret_cast<int4*>(out)[ME] = reinterpret_cast<const int4*>(in + in[4 - BROKEN])[ME];
}
KERNEL(misaligned_coordinate) {
  startBarrier(1);
  if (ME == 0) {
    expectBytes(barrier(), tileBytes);
    loadTile(tile, &map, BROKEN ? 4 : 8, 0, barrier());
  }
  wait(barrier(), 0);
}

KERNEL(unwritten_global) {
  if (ME < 128 - BROKEN) out[ME] = 1;
  __syncthreads();
  out[128 + ME] = out[127 - ME] + 1;
}
KERNEL(unwritten_shared_decides_branch) {
  clearTile(false, 128 - BROKEN);
  if (tile[ME] > 0) atomicAdd(tile + 200, 1);
}
KERNEL(unwritten_half_word) {
  reinterpret_cast<short*>(tile)[2 * ME] = 1;
  __syncthreads();
  out[ME] = tile[127 - ME] & (BROKEN ? in[1023] << 8 : in[1023]);
}
// Junk in the last four columns of B may be dropped by a select, but not by a product with zero.
KERNEL(unwritten_matrix_columns) {
  clearTile(false, 16);
  float d[4] = {};
  mma(d, 0, tile[ME % 32]);
  const bool live = in[ME % 4] < 2;
  out[ME] = __float_as_int(BROKEN ? d[0] * live : live ? d[0] : 0);
}
KERNEL(unwritten_wgmma_row) {
  clearTile(true, tileWords - 32);
  float d[4] = {};
  startMultiply(d);
  wgmmaWait<0>();
  pin(d);
  out[ME] = BROKEN || in[ME] < 124 ? d[2] : 0;
}
KERNEL(unwritten_atomic) {
  if (!BROKEN) out[ME] = 0;
  atomicAdd(out + ME, 1);
}
KERNEL(unwritten_tile_stored) {
  clearTile(true, tileWords - BROKEN);
  if (ME == 0) storeTile(&map, 0, 0, tile);
  waitForStores();
}

// Whichever warp runs first, the slot has a value, so only the missing order is wrong.
KERNEL(read_races_write) {
  clearTile();
  tile[ME] = ME + 1;
  if (!BROKEN) __syncthreads();
  out[ME] = tile[(ME + 32) % 128];
}
KERNEL(writes_race) { tile[ME % 32] = BROKEN ? ME : ME % 32; }
KERNEL(lanes_race) {
  tile[ME] = ME;
  if (!BROKEN) __syncwarp();
  out[ME] = tile[ME ^ 1];
}
KERNEL(wait_covers_one_thread) {
  copyAsync(tile + 4 * ME, in + 4 * ME);
  PTX("cp.async.wait_all;");
  if (!BROKEN) __syncwarp();
  out[ME] = tile[4 * (ME ^ 1)];
}
KERNEL(arrival_covers_one_lane) {
  startBarrier(1);
  if (ME < 32) {
    tile[ME] = 1;
    if (!BROKEN) __syncwarp();
    if (ME == 0) arrive(barrier());
  } else {
    wait(barrier(), 0);
    out[ME] = tile[ME % 32];
  }
}

KERNEL(copy_not_awaited) {
  copyAsync(tile + 4 * ME, in + 4 * ME);
  PTX("cp.async.commit_group;");
  if (BROKEN)
    PTX("cp.async.wait_group 1;");
  else
    PTX("cp.async.wait_group 0;");
  out[ME] = tile[4 * ME];
}
KERNEL(load_not_awaited) {
  startBarrier(1);
  startLoad(map);
  __syncthreads();
  if (!BROKEN) wait(barrier(), 0);
  out[ME] = tile[ME];
}
KERNEL(exit_during_load) {
  startBarrier(1);
  startLoad(map);
  if (!BROKEN) wait(barrier(), 0);
}
KERNEL(store_source_overwritten) {
  clearTile();
  if (ME == 0) storeTile(&map, 0, 0, tile);
  if (!BROKEN) waitForStores();
  __syncthreads();
  tile[ME] = 1;
}
KERNEL(exit_during_store) {
  clearTile();
  if (ME == 0) storeTile(&map, 0, 0, tile);
  if (!BROKEN) waitForStores();
}
KERNEL(accumulator_read_early) {
  clearTile();
  float first[4] = {}, second[4] = {};
  startMultiply(first);
  startMultiply(second);
  wgmmaWait<1>();
  pin(first);
  pin(second);
  out[128 + ME] = BROKEN ? second[0] : first[0];
  finishMultiply(second, out);
}
KERNEL(a_register_written_early) {
  clearTile();
  asm volatile("{ .reg .b32 a, d<4>;\n mov.b32 a, 0; wgmma.fence.sync.aligned;\n"
               "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, {a, a, a, a},"
               " %0, 0, 1, 1, 0;\n wgmma.commit_group.sync.aligned;\n"
               "wgmma.wait_group.sync.aligned %1;\n add.u32 a, a, 1; }" ::"l"(descriptor(tile)),
               "n"(BROKEN));
}
KERNEL(operand_overwritten_early) {
  clearTile();
  float d[4] = {};
  startMultiply(d);
  if (!BROKEN) wgmmaWait<0>();
  __syncthreads();
  tile[ME] = 1;
  finishMultiply(d, out);
}

KERNEL(accumulator_scaled_without_fence) {
  clearTile();
  float d[4] = {};
  startMultiply(d);
  finishMultiply(d, out);
  d[1] *= 3;
  pin(d);
  if (!BROKEN) wgmmaFence();
  wgmma(d, descriptor(tile), descriptor(tile));
  wgmmaCommit();
  finishMultiply(d, out);
}

KERNEL(new_accumulators_without_fence) {
  clearTile();
  float d[4] = {};
  startMultiply(d);
  finishMultiply(d, out);
  if (!BROKEN) wgmmaFence();
  asm volatile("{ .reg .b32 d<4>;\n wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
               " {d0, d1, d2, d3}, %0, %0, 0, 1, 1, 0, 0; }" ::"l"(descriptor(tile)));
  wgmmaCommit();
  wgmmaWait<0>();
}

KERNEL(write_then_wgmma) {
  clearTile(!BROKEN);
  float d[4] = {};
  startMultiply(d);
  finishMultiply(d, out);
}
KERNEL(copy_then_wgmma) {
  for (int i = 0; i < 4; ++i) copyAsync(tile + 512 * i + 4 * ME, in, 0);
  PTX("cp.async.wait_all;");
  if (!BROKEN) proxyFence();
  __syncthreads();
  float d[4] = {};
  startMultiply(d);
  finishMultiply(d, out);
}
KERNEL(read_then_load) {
  startBarrier(1);
  clearTile();
  out[ME] = tile[ME];
  if (!BROKEN) proxyFence();
  __syncthreads();
  startLoad(map);
  wait(barrier(), 0);
}
KERNEL(init_then_load) {
  if (ME == 0) init(barrier(), 1);
  if (!BROKEN) initFence();
  __syncthreads();
  startLoad(map);
  wait(barrier(), 0);
}

KERNEL(used_before_init) {
  if (ME == 0) init(barrier(), 128);
  if (!BROKEN) __syncthreads();
  arrive(barrier());
}
KERNEL(too_many_arrivals) {
  startBarrier(2);
  if (ME == 0) arrive(barrier(), 2 + BROKEN);
}
KERNEL(phase_never_observed) {
  startBarrier(1);
  if (ME != 0) return;
  arrive(barrier());
  if (!BROKEN) wait(barrier(), 0);
  arrive(barrier());
}
KERNEL(bytes_reused_without_inval) {
  startBarrier(1);
  if (ME != 0) return;
  if (!BROKEN) invalidate(barrier());
  tile[tileWords] = 1;
}

KERNEL(barrier_counts_differ) { barSync(1, BROKEN && ME < 32 ? 96 : 128); }
KERNEL(arrives_twice) {
  if (ME < 32) barArrive(1, 128);
  if (ME < 32 && BROKEN) barArrive(1, 128);
  __syncthreads();
  if (ME >= 32) barSync(1, 128);
}

// 384 threads start with 168 registers each.
BOUNDED_KERNEL(pool_too_small, __launch_bounds__(384, 1)) {
  if (ME >= 128)
    PTX("setmaxnreg.inc.sync.aligned.u32 240;");
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(BROKEN ? 32 : 24));
}
BOUNDED_KERNEL(decrease_raises, __launch_bounds__(384, 1)) {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(BROKEN ? 176 : 168));
}
#if BROKEN
BOUNDED_KERNEL(entry_count_unknown, __launch_bounds__(384))
#else
BOUNDED_KERNEL(entry_count_unknown, __launch_bounds__(384, 1))
#endif
{
  PTX("setmaxnreg.dec.sync.aligned.u32 24;");
}

KERNEL(mask_omits_lane) { out[ME] = __shfl_xor_sync(BROKEN ? ~1U : ~0U, ME, 2); }
KERNEL(mma_after_exit) {
  if (ME >= (BROKEN ? 16 : 32)) return;
  float d[4] = {};
  mma(d, 0, 0);
}
KERNEL(descriptors_differ) {
  clearTile();
  float d[4] = {};
  startMultiply(d, BROKEN && ME < 32 ? 256 : 0);
  finishMultiply(d, out);
}

KERNEL(too_many_bytes_expected) {
  startBarrier(1);
  startLoad(map, tileBytes + 16 * BROKEN);
  wait(barrier(), 0);
}
KERNEL(barrier_never_fills) {
  if (ME < 128 - 32 * BROKEN) barSync(1, 128);
}
KERNEL(endless_loop) {
  while (*static_cast<const volatile int*>(in + 1) == BROKEN) out[ME] = 1;
}

KERNEL(map_in_shared_memory) {
  clearTile();
  if (ME == 0) storeTile(BROKEN ? reinterpret_cast<TensorMap*>(tile) : &map, 0, 0, tile);
  waitForStores();
}
KERNEL(traps) {
  if (in[ME] == (BROKEN ? 77 : -1)) __trap();
}
