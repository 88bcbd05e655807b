// RUN: %opt %s --fuse-maps | FileCheck %s

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

// The negation joins its user. The row's reciprocal would be computed once for each column.
// CHECK-LABEL: "chain"
// CHECK: tile.map {{.*}} -> tensor<4x1xf32>
// CHECK:   arith.divf
// CHECK: tile.map {{.*}} -> tensor<4x8xf32>
// CHECK-NEXT: ^bb0
// CHECK-NEXT: %[[NEGATED:.*]] = arith.negf
// CHECK-NEXT: arith.mulf %[[NEGATED]]
// CHECK-NOT: tile.map
tile.kernel "chain" {
  %x, %total, %one = "test.values"() : () -> (!tile, !row, f32)
  %inverse = tile.map %total : (!row) -> !row {
  ^bb0(%a: f32):
    %b = arith.divf %one, %a : f32
    tile.yield %b : f32
  }
  %negated = tile.map %x : (!tile) -> !tile {
  ^bb0(%a: f32):
    %b = arith.negf %a : f32
    tile.yield %b : f32
  }
  %scaled = tile.map %negated, %inverse : (!tile, !row) -> !tile {
  ^bb0(%a: f32, %b: f32):
    %c = arith.mulf %a, %b : f32
    tile.yield %c : f32
  }
  "test.use"(%scaled) : (!tile) -> ()
}

// A tile with two users is held anyway.
// CHECK-LABEL: "two_users"
// CHECK: %[[NEGATED:.*]] = tile.map
// CHECK: tile.map %[[NEGATED]]
tile.kernel "two_users" {
  %x = "test.value"() : () -> !tile
  %negated = tile.map %x : (!tile) -> !tile {
  ^bb0(%a: f32):
    %b = arith.negf %a : f32
    tile.yield %b : f32
  }
  %power = tile.map %negated : (!tile) -> !tile {
  ^bb0(%a: f32):
    %b = math.exp2 %a : f32
    tile.yield %b : f32
  }
  "test.use"(%negated, %power) : (!tile, !tile) -> ()
}
