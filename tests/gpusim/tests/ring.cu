// c = a * b^T in the shape of a Hopper attention kernel: persistent blocks, a producer thread that
// feeds a TMA ring, two consumer warpgroups that take turns and keep two groups in flight, and
// results that leave through shared memory. A tile of c is 128 x 8.

#include "device.cuh"

constexpr int stages = 2;
struct Shared {
  alignas(1024) short a[stages][2][64 * 64];
  alignas(1024) short b[stages][8 * 64];
  alignas(128) float c[2][64 * 8];
  u64 full[stages], empty[stages];
};

DEVICE void produce(Shared& s, const TensorMap& a, const TensorMap& b, int tiles, int steps) {
  int n = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      const int slot = n % stages;
      wait(&s.empty[slot], (n / stages & 1) ^ 1);
      expectBytes(&s.full[slot], sizeof(s.a[0]) + sizeof(s.b[0]));
      for (int half = 0; half < 2; ++half)
        loadTile(s.a[slot][half], &a, 64 * step, 128 * tile + 64 * half, &s.full[slot]);
      loadTile(s.b[slot], &b, 64 * step, 0, &s.full[slot]);
    }
  }
}

DEVICE void consume(Shared& s, const TensorMap& c, int tiles, int steps) {
  const int group = threadIdx.x / 128 - 1, me = threadIdx.x % 128;
  const int myTurn = 1 + group, otherTurn = 2 - group, ownBarrier = 3 + group;
  if (group == 1) barArrive(otherTurn, 256);
  int n = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float d[4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      const int slot = n % stages;
      wait(&s.full[slot], n / stages & 1);
      barSync(myTurn, 256);
      pin(d);
      wgmmaFence();
      for (int k = 0; k < 64; k += 16)
        wgmma(d, descriptor(s.a[slot][group] + k), descriptor(s.b[slot] + k));
      wgmmaCommit();
      barArrive(otherTurn, 256);
      wgmmaWait<1>();
      if (step > 0 && me == 0) arrive(&s.empty[(n - 1) % stages]);
    }
    wgmmaWait<0>();
    pin(d);
    if (me == 0) arrive(&s.empty[(n - 1) % stages]);

    for (int r = 0; r < 4; ++r)
      s.c[group][8 * (me / 32 * 16 + me % 32 / 4 + r / 2 * 8) + me % 4 * 2 + r % 2] = d[r];
    proxyFence();
    barSync(ownBarrier, 128);
    if (me == 0) {
      storeTile(&c, 0, 128 * tile + 64 * group, s.c[group]);
      waitForStores(); // The next turn keeps the other threads from overwriting s.c before this.
    }
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void kernel(const __grid_constant__ TensorMap a,
                                                            const __grid_constant__ TensorMap b,
                                                            const __grid_constant__ TensorMap c,
                                                            int tiles, int steps) {
  __shared__ Shared s;
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < stages; ++slot) {
      init(&s.full[slot], 1);
      init(&s.empty[slot], 2);
    }
    initFence();
  }
  __syncthreads();
  if (threadIdx.x < 128) {
    PTX("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) produce(s, a, b, tiles, steps);
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(s, c, tiles, steps);
  }
}
