// RUN: attnc-opt %s --cpu-expand-integers | FileCheck %s

// The launch's own division stays. In the grid, neither a conversion nor a division may trap.
// CHECK: %[[COUNT:.*]] = arith.divsi %n, %divisor
// CHECK: tile.grid(%[[COUNT]])
// CHECK: arith.cmpf
// CHECK: arith.fptosi
// CHECK: arith.select
// CHECK-NOT: arith.divsi {{.*}}, %divisor
tile.kernel "quotient" {
  %n = tile.parameter "n" : i32
  %divisor = tile.parameter "divisor" : i32
  %x = tile.parameter "x" : f32
  %p = tile.parameter "p" : i64
  %count = arith.divsi %n, %divisor : i32
  tile.grid(%count) {
  ^bb0(%index: i32):
    %dividend = arith.fptosi %x : f32 to i32
    %quotient = arith.divsi %dividend, %divisor : i32
    tile.store_scalar %quotient, %p[%index] : i32
  }
}
