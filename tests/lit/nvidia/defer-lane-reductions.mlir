// RUN: %opt %s --defer-lane-reductions | FileCheck %s

!tile = tensor<64x16xf32>
!row = tensor<64x1xf32>

// CHECK-LABEL: "scaled"
// CHECK: %[[PARTS:.*]] = scf.for
// CHECK:   nv.thread_reduce_add
// CHECK: %[[TOTAL:.*]] = nv.quad_reduce_add %[[PARTS]]
// CHECK: "test.use"(%[[TOTAL]])
tile.kernel "scaled" {
  %c0, %c1, %n, %x, %shrink = "test.values"() : () -> (i32, i32, i32, !tile, !row)
  %nothing = arith.constant 0.0 : f32
  %zero = tile.splat %nothing : !row
  %total = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zero) -> !row : i32 {
    %scaled = tile.map %sum, %shrink : (!row, !row) -> !row {
    ^bb0(%a: f32, %b: f32):
      %c = arith.mulf %a, %b : f32
      tile.yield %c : f32
    }
    %next = tile.row_sum %x, %scaled : !tile -> !row
    scf.yield %next : !row
  }
  "test.use"(%total) : (!row) -> ()
}

// A sum that is read on the way must be whole. Four parts would count an initial value four times.
// CHECK-LABEL: "left_alone"
// CHECK-COUNT-2: tile.row_sum
// CHECK-NOT: nv.quad_reduce_add
tile.kernel "left_alone" {
  %c0, %c1, %n, %x = "test.values"() : () -> (i32, i32, i32, !tile)
  %nothing = arith.constant 0.0 : f32
  %unit = arith.constant 1.0 : f32
  %zero = tile.splat %nothing : !row
  %one = tile.splat %unit : !row
  scf.for %t = %c0 to %n step %c1 iter_args(%read = %zero, %biased = %one) -> (!row, !row) : i32 {
    %a = tile.row_sum %x, %read : !tile -> !row
    "test.use"(%a) : (!row) -> ()
    %b = tile.row_sum %x, %biased : !tile -> !row
    scf.yield %a, %b : !row, !row
  }
}
