// RUN: %opt %s --set=consumer_warp_count=8 --pipeline-mma --verify-diagnostics \
// RUN:   | FileCheck %s --check-prefixes=CHECK,TURNS
// RUN: %opt %s --set=consumer_warp_count=4 --pipeline-mma --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=_turn

!view = !tile.view<f16>
!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
!pending = !nv.pending<!sum>

// The second product runs a step late, under the next step's work. Two warpgroups take turns.
// CHECK-LABEL: "rotated"
// TURNS: nv.pingpong_arrive
// CHECK: nv.mma {{.*}} transposed
// CHECK: "test.work"
// CHECK: tile.truncf
// CHECK: %[[LAST:.*]]:2 = scf.for {{.*}} iter_args(%[[SUM:.*]] = %{{.*}}, %[[P:.*]] = %{{.*}})
// TURNS:   nv.pingpong_wait
// CHECK:   %[[FIRST:.*]] = nv.mma {{.*}} transposed
// CHECK:   %[[SECOND:.*]] = nv.mma %[[P]], %{{.*}} plus %[[SUM]]
// TURNS:   nv.pingpong_arrive
// CHECK:   nv.await %[[FIRST]]
// CHECK:   "test.work"
// CHECK:   nv.await %[[SECOND]]
// CHECK:   tile.truncf
// CHECK:   scf.yield
// CHECK: nv.mma %[[LAST]]#1, %{{.*}} plus %[[LAST]]#0
// CHECK: %[[OUT:.*]] = nv.await
// CHECK: "test.use"(%[[OUT]])
// TURNS: nv.pingpong_wait
tile.kernel "rotated" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %keys = nv.pipeline %view stages 2 bulk : (!view) -> !ring
  %values = nv.pipeline %view stages 2 bulk : (!view) -> !ring
  nv.roles producer {
  ^bb0:
  } consumer {
    %q, %zeros = "test.values"() : () -> (!factor, !sum)
    %out = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zeros) -> !sum : i32 {
      %k = nv.wait %keys : !ring
      %first = nv.mma %q, %k transposed : (!factor, !slot) -> !pending
      %s = nv.await %first : !pending
      nv.release %k : !slot
      %weights = "test.work"(%s) : (!sum) -> !sum
      %p = tile.truncf %weights : !sum -> !factor
      %v = nv.wait %values : !ring
      %second = nv.mma %p, %v plus %sum : (!factor, !slot, !sum) -> !pending
      %next = nv.await %second : !pending
      nv.release %v : !slot
      scf.yield %next : !sum
    } {tile.nonempty}
    "test.use"(%out) : (!sum) -> ()
  }
}

// A sweep that may have no step has no first step to peel.
// CHECK-LABEL: "maybe_empty"
// CHECK-NOT: nv.mma
// CHECK: scf.for
// CHECK: scf.yield
// CHECK-NOT: nv.mma
tile.kernel "maybe_empty" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %keys = nv.pipeline %view stages 2 bulk : (!view) -> !ring
  %values = nv.pipeline %view stages 2 bulk : (!view) -> !ring
  nv.roles producer {
  ^bb0:
  } consumer {
    %q, %zeros = "test.values"() : () -> (!factor, !sum)
    %out = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zeros) -> !sum : i32 {
      %k = nv.wait %keys : !ring
      %first = nv.mma %q, %k transposed : (!factor, !slot) -> !pending
      %s = nv.await %first : !pending
      nv.release %k : !slot
      %weights = "test.work"(%s) : (!sum) -> !sum
      %p = tile.truncf %weights : !sum -> !factor
      %v = nv.wait %values : !ring
      %second = nv.mma %p, %v plus %sum : (!factor, !slot, !sum) -> !pending
      %next = nv.await %second : !pending
      nv.release %v : !slot
      scf.yield %next : !sum
    }
    "test.use"(%out) : (!sum) -> ()
  }
}

// -----

!tile = tensor<64x16xf32>
!row = tensor<64x1xf32>

tile.kernel "no_mma" {
  %n, %c0, %c1, %scores, %lowest = "test.values"() : () -> (i32, i32, i32, !tile, !row)
  nv.roles producer {
  ^bb0:
  } consumer {
    // expected-error @+1 {{is an online softmax that the schedule asks to overlap}}
    %max = scf.for %t = %c0 to %n step %c1 iter_args(%old = %lowest) -> !row : i32 {
      %new = tile.row_max %scores, %old : !tile -> !row
      scf.yield %new : !row
    }
    "test.use"(%max) : (!row) -> ()
  }
}
