// RUN: %opt %s --specialize-warps | FileCheck %s

!view = !tile.view<f16>
!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>

// The producer is one more warpgroup. It gets the copy, with its loop and its index, and no more.
// CHECK: nv.launch %{{.*}} blocks of 256
// CHECK: nv.roles producer {
// CHECK-NEXT: scf.for %[[T:.*]] = %
// CHECK-NEXT:   %[[ROW:.*]] = arith.muli %[[T]]
// CHECK-NEXT:   nv.copy_async %{{.*}}[%[[ROW]],
// CHECK-NEXT: }
// CHECK-NEXT: } consumer {
// CHECK-NEXT: scf.for
// CHECK-NOT:    nv.copy_async
// CHECK:        nv.wait
// CHECK:        nv.release
// CHECK:        nv.ptx "sleep"
tile.kernel "copies" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %ring = nv.pipeline %view stages 2 bulk : (!view) -> !ring
  nv.launch %n blocks of 128 {
  ^bb0(%block: i32):
    scf.for %t = %c0 to %n step %c1 : i32 {
      %row = arith.muli %t, %block : i32
      nv.copy_async %ring[%row, %c0] : !ring
      %slot = nv.wait %ring : !ring
      nv.release %slot : !slot
      %other = arith.addi %t, %block : i32
      nv.ptx "sleep" "nanosleep.u32 $0;" (%other) : (i32) -> ()
    }
  }
}
