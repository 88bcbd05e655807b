// RUN: %opt %s --set=mma_kind=wgmma,consumer_warp_count=4 --distribute --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not='tensor<'

!view = !tile.view<f16>
!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
!pending = !nv.pending<!sum>

// No tile is left. Each of 128 threads holds 32 of the 64x64 sums.
// CHECK-LABEL: "wgmma"
// CHECK: nv.tensor_map {{.*}}box = array<i32: 64, 64>{{.*}}swizzleBytes = 128
// CHECK: mbarrier.init
// CHECK: bar.sync 0
// CHECK: mbarrier.arrive.expect_tx
// CHECK: cp.async.bulk.tensor.2d
// CHECK: mbarrier.try_wait.parity
// CHECK: nv.allocate : !nv.registers<32, f32>
// CHECK: wgmma.fence
// CHECK-COUNT-4: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// CHECK-NEXT: wgmma.commit_group
// CHECK-NEXT: wgmma.wait_group.sync.aligned 0
// CHECK: mbarrier.arrive.shared
// CHECK: st.global
tile.kernel "wgmma" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %ring = nv.pipeline %view stages 1 bulk {barriers = 8192 : i32, offset = 0 : i32} : (!view) -> !ring
  nv.launch %n blocks of 128 {
  ^bb0(%block: i32):
    nv.copy_async %ring[%block, %c0] : !ring
    %slot = nv.wait %ring : !ring
    %pending = nv.mma %slot, %slot transposed : (!slot, !slot) -> !pending
    %s = nv.await %pending : !pending
    nv.release %slot : !slot
    tile.store %s, %view[%block, %c0] : !sum -> !view
  }
}

// CHECK-LABEL: "mma_sync"
// CHECK: cp.async.cg.shared.global
// CHECK: cp.async.wait_all
// CHECK-NEXT: bar.sync 0
// CHECK: nv.allocate : !nv.registers<32, f32>
// CHECK: ldmatrix
// CHECK: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
// CHECK: st.global
tile.kernel "mma_sync" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %ring = nv.pipeline %view stages 1 {offset = 0 : i32} : (!view) -> !ring
  nv.launch %n blocks of 128 {
  ^bb0(%block: i32):
    nv.copy_async %ring[%block, %c0] : !ring
    nv.barrier
    %slot = nv.wait %ring : !ring
    %s = nv.mma %slot, %slot transposed : (!slot, !slot) -> !sum
    nv.release %slot : !slot
    tile.store %s, %view[%block, %c0] : !sum -> !view
  }
}

// -----

%n, %x = "test.values"() : () -> (i32, f32)
nv.launch %n blocks of 128 {
^bb0(%block: i32):
  // expected-error @+1 {{has a shape that 4 warps cannot share}}
  %tile = tile.splat %x : tensor<24x16xf32>
}
