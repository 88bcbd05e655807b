// RUN: %opt %s --pipeline-cp-async | FileCheck %s

!view = !tile.view<f16>
!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>

// Each tile is copied while the other is in use, so one buffer each is enough.
// CHECK-LABEL: "in_turn"
// CHECK: %[[K:.*]] = nv.pipeline %{{.*}} stages 1
// CHECK: %[[V:.*]] = nv.pipeline %{{.*}} stages 1
// CHECK: scf.if
// CHECK-NEXT: nv.copy_async %[[K]]
// CHECK: scf.for %[[T:.*]] = %{{.*}} to %[[END:.*]] step
// CHECK-NEXT: nv.barrier
// CHECK-NEXT: nv.copy_async %[[V]][%[[T]],
// CHECK-NEXT: nv.wait %[[K]]
// CHECK:      nv.barrier
// CHECK-NEXT: %[[NEXT:.*]] = arith.addi %[[T]]
// CHECK-NEXT: %[[MORE:.*]] = arith.cmpi slt, %[[NEXT]], %[[END]]
// CHECK-NEXT: scf.if %[[MORE]]
// CHECK-NEXT:   nv.copy_async %[[K]][%[[NEXT]],
// CHECK:      nv.wait %[[V]]
tile.kernel "in_turn" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %keys = nv.pipeline %view stages 1 : (!view) -> !ring
  %values = nv.pipeline %view stages 1 : (!view) -> !ring
  scf.for %t = %c0 to %n step %c1 : i32 {
    nv.copy_async %keys[%t, %c0] : !ring
    %k = nv.wait %keys : !ring
    nv.release %k : !slot
    nv.copy_async %values[%t, %c0] : !ring
    %v = nv.wait %values : !ring
    nv.release %v : !slot
  }
}

// A tile that is in use while its successor arrives needs two.
// CHECK-LABEL: "alone"
// CHECK: nv.pipeline %{{.*}} stages 2
tile.kernel "alone" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %keys = nv.pipeline %view stages 1 : (!view) -> !ring
  scf.for %t = %c0 to %n step %c1 : i32 {
    nv.copy_async %keys[%t, %c0] : !ring
    %k = nv.wait %keys : !ring
    nv.release %k : !slot
  }
}
