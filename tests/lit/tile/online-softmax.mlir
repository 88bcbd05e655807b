// RUN: %opt %s --online-softmax --verify-diagnostics | FileCheck %s

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

// Three sweeps become one, which rescales both sums. The division comes last.
// CHECK-LABEL: "attention"
// CHECK: %[[ALL:.*]]:3 = scf.for
// CHECK-SAME: iter_args(%[[OLD:.*]] = %{{.*}}, %[[TOTAL:.*]] = %{{.*}}, %[[OUT:.*]] = %{{.*}})
// CHECK:   %[[NEW:.*]] = tile.row_max %{{.*}}, %[[OLD]]
// CHECK:   %[[SHRINK:.*]] = tile.exp %[[OLD]] minus %[[NEW]]
// CHECK:   %[[P:.*]] = tile.exp %{{.*}} minus %[[NEW]]
// CHECK:   %[[SCALED:.*]] = tile.map %[[TOTAL]], %[[SHRINK]]
// CHECK:   tile.row_sum %[[P]], %[[SCALED]]
// CHECK:   %[[SCALED:.*]] = tile.map %[[OUT]], %[[SHRINK]]
// CHECK:   tile.dot {{.*}} plus %[[SCALED]]
// CHECK-NOT: scf.for
// CHECK: tile.normalize %[[ALL]]#2 by %[[ALL]]#1
tile.kernel "attention" {
  %c0, %c1, %n = "test.values"() : () -> (i32, i32, i32)
  %lowest = "test.value"() : () -> !row
  %nothing = arith.constant 0.0 : f32
  %zero = tile.splat %nothing : !row
  %top = scf.for %t = %c0 to %n step %c1 iter_args(%most = %lowest) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    %next = tile.row_max %x, %most : !tile -> !row
    scf.yield %next : !row
  }
  %total = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zero) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    %p = tile.exp %x minus %top {log2_base = 1.0} : !tile, !row
    %next = tile.row_sum %p, %sum : !tile -> !row
    scf.yield %next : !row
  }
  %zeros = tile.splat %nothing : !tile
  %out = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zeros) -> !tile : i32 {
    %x, %v = "test.values"(%t) : (i32) -> (!tile, tensor<8x8xf32>)
    %p = tile.exp %x minus %top {log2_base = 1.0} : !tile, !row
    %weights = tile.normalize %p by %total : !tile, !row
    %next = tile.dot %weights, %v plus %sum : (!tile, tensor<8x8xf32>, !tile) -> !tile
    scf.yield %next : !tile
  }
  "test.use"(%out) : (!tile) -> ()
}

// -----

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

// A sum of squares does not shrink by exp(old - new).
tile.kernel "not_linear" {
  %c0, %c1, %n = "test.values"() : () -> (i32, i32, i32)
  %lowest = "test.value"() : () -> !row
  %nothing = arith.constant 0.0 : f32
  %zero = tile.splat %nothing : !row
  %top = scf.for %t = %c0 to %n step %c1 iter_args(%most = %lowest) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    // expected-error @+1 {{cannot be fused}}
    %next = tile.row_max %x, %most : !tile -> !row
    scf.yield %next : !row
  }
  %total = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %zero) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    %p = tile.exp %x minus %top {log2_base = 1.0} : !tile, !row
    %square = tile.map %p : (!tile) -> !tile {
    ^bb0(%a: f32):
      %product = arith.mulf %a, %a : f32
      tile.yield %product : f32
    }
    %next = tile.row_sum %square, %sum : !tile -> !row
    scf.yield %next : !row
  }
  "test.use"(%total) : (!row) -> ()
}

// -----

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

// Rescaling would shrink the initial value too.
tile.kernel "not_from_zero" {
  %c0, %c1, %n = "test.values"() : () -> (i32, i32, i32)
  %lowest = "test.value"() : () -> !row
  %one = arith.constant 1.0 : f32
  %ones = tile.splat %one : !row
  %top = scf.for %t = %c0 to %n step %c1 iter_args(%most = %lowest) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    // expected-error @+1 {{cannot be fused}}
    %next = tile.row_max %x, %most : !tile -> !row
    scf.yield %next : !row
  }
  %total = scf.for %t = %c0 to %n step %c1 iter_args(%sum = %ones) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    %p = tile.exp %x minus %top {log2_base = 1.0} : !tile, !row
    %next = tile.row_sum %p, %sum : !tile -> !row
    scf.yield %next : !row
  }
  "test.use"(%total) : (!row) -> ()
}

// -----

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

tile.kernel "other_bounds" {
  %c0, %c1, %n, %m = "test.values"() : () -> (i32, i32, i32, i32)
  %lowest = "test.value"() : () -> !row
  %nothing = arith.constant 0.0 : f32
  %zero = tile.splat %nothing : !row
  %top = scf.for %t = %c0 to %n step %c1 iter_args(%most = %lowest) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    // expected-error @+1 {{cannot be fused}}
    %next = tile.row_max %x, %most : !tile -> !row
    scf.yield %next : !row
  }
  %total = scf.for %t = %c0 to %m step %c1 iter_args(%sum = %zero) -> !row : i32 {
    %x = "test.logits"(%t) : (i32) -> !tile
    %p = tile.exp %x minus %top {log2_base = 1.0} : !tile, !row
    %next = tile.row_sum %p, %sum : !tile -> !row
    scf.yield %next : !row
  }
  "test.use"(%total) : (!row) -> ()
}
