// One wrapper for each instruction that the test kernels use.

using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) TensorMap {
  char opaque[128];
};

#define DEVICE static __device__ __forceinline__
#define PTX(text) asm volatile(text ::: "memory")

DEVICE u32 sharedAddress(const void* p) { return __cvta_generic_to_shared(p); }
DEVICE void proxyFence() { PTX("fence.proxy.async;"); }
DEVICE void barSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void barArrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void copyAsync(void* to, const void* from, int sourceBytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)), "l"(from),
               "r"(sourceBytes)
               : "memory");
}

DEVICE void init(u64* barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(sharedAddress(barrier)), "r"(count)
               : "memory");
}
DEVICE void initFence() { PTX("fence.mbarrier_init.release.cluster;"); }
DEVICE void invalidate(u64* barrier) {
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(sharedAddress(barrier)) : "memory");
}
DEVICE void arrive(u64* barrier, int count = 1) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(barrier)), "r"(count)
               : "memory");
}
DEVICE void expectBytes(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(barrier)),
               "r"(bytes)
               : "memory");
}
DEVICE void wait(u64* barrier, int parity) {
  asm volatile("{ .reg .pred done;\n again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
               "@!done bra again; }" ::"r"(sharedAddress(barrier)),
               "r"(parity)
               : "memory");
}

DEVICE void loadTile(void* to, const TensorMap* map, int column, int row, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(sharedAddress(to)),
               "l"(map), "r"(column), "r"(row), "r"(sharedAddress(barrier))
               : "memory");
}
DEVICE void storeTile(const TensorMap* map, int column, int row, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(column), "r"(row), "r"(sharedAddress(from))
      : "memory");
  PTX("cp.async.bulk.commit_group;");
}
DEVICE void waitForStores() { PTX("cp.async.bulk.wait_group.read 0;"); }

/// A K-major tile with 128-byte swizzled rows.
DEVICE u64 descriptor(const void* tile) {
  return (sharedAddress(tile) >> 4 & 0x3fff) | u64{1024 / 16} << 32 | u64{1} << 62;
}
/// Keeps the compiler from moving uses of the registers across the neighbouring instruction.
DEVICE void pin(float (&d)[4]) {
  asm volatile("" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])::"memory");
}
DEVICE void wgmmaFence() { PTX("wgmma.fence.sync.aligned;"); }
DEVICE void wgmmaCommit() { PTX("wgmma.commit_group.sync.aligned;"); }
template <int mayRemain> DEVICE void wgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(mayRemain) : "memory");
}
DEVICE void wgmma(float (&d)[4], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, "
               "1, 0, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "l"(a), "l"(b));
}
DEVICE void mma(float (&d)[4], u32 a, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
               "{%4, %4, %4, %4}, {%5, %5}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a), "r"(b));
}
