// RUN: %opt %s --set=mma_kind=wgmma --promote-to-shared-memory | FileCheck %s --check-prefixes=CHECK,WGMMA
// RUN: %opt %s --set=mma_kind=mma_sync --promote-to-shared-memory | FileCheck %s --check-prefixes=CHECK,SYNC

!view = !tile.view<f16>
!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>

// A factor from outside the sweep is held across it. A 16-bit bias comes by TMA, or else stays a load.
// WGMMA: %[[OUTER:.*]] = nv.pipeline %{{.*}} stages 1 bulk
// WGMMA: %[[INNER:.*]] = nv.pipeline %{{.*}} stages 2 bulk
// WGMMA: %[[BIAS:.*]] = nv.pipeline %{{.*}} stages 2 bulk
// SYNC: %[[OUTER:.*]] = nv.pipeline %{{.*}} stages 1 :
// SYNC: %[[INNER:.*]] = nv.pipeline %{{.*}} stages 1 :
// CHECK: tile.grid
// CHECK: nv.copy_async %[[OUTER]]
// CHECK: %[[A:.*]] = nv.wait %[[OUTER]]
// CHECK: scf.for
// CHECK:   nv.copy_async %[[INNER]]
// WGMMA:   nv.copy_async %[[BIAS]]
// WGMMA:   nv.load_shared {{.*}} -> tensor<64x64xf32>
// SYNC:    tile.load {{.*}} -> tensor<64x64xf32>
// CHECK:   %[[B:.*]] = nv.wait %[[INNER]]
// WGMMA:   %[[PENDING:.*]] = nv.mma %[[A]], %[[B]] {{.*}} -> !nv.pending
// WGMMA:   nv.await %[[PENDING]]
// SYNC:    nv.mma %[[A]], %[[B]] {{.*}} -> tensor
// CHECK-NEXT: nv.release %[[B]]
// CHECK: }
// CHECK-NEXT: nv.release %[[A]]
tile.kernel "product" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  tile.grid (%n) {
  ^bb0(%item: i32):
    %a = tile.load %view[%item, %c0] : !view -> !factor
    scf.for %t = %c0 to %n step %c1 : i32 {
      %b = tile.load %view[%t, %c0] : !view -> !factor
      %bias = tile.load %view[%t, %c0] : !view -> !sum
      %s = tile.dot %a, %b : (!factor, !factor) -> !sum
      "test.use"(%s, %bias) : (!sum, !sum) -> ()
    }
  }
}
