// RUN: %opt %s --reverse-mode-autodiff --verify-diagnostics | FileCheck %s

!a = !attn.tensor<"ij", f32>
!b = !attn.tensor<"hjk", f32>
!c = !attn.tensor<"hik", f32>

// A factor's gradient is a contraction with the other factor, over every axis that it lacks.
// The gradient of b is not asked for, and not built.
// CHECK-LABEL: attn.program "product"
// CHECK: %[[D:.*]] = attn.contract %d_c, %b {{.*}} -> !attn.tensor<"ij", f32>
// CHECK-NOT: attn.contract
// CHECK: attn.output %[[D]]
attn.program "product" fixed {} {
  %a = attn.input "a" stored f32 : !a
  %b = attn.input "b" stored f32 : !b
  %c = attn.contract %a, %b : (!a, !b) -> !c
  %d_c = attn.input "d_c" stored f32 : !c
  attn.cotangent %c, %d_c : !c, !c
  %d_a = attn.gradient %a : (!a) -> !a
  attn.output %d_a as "d_a" stored f32 : !a
}

// -----

!row = !attn.tensor<"j", f32>
!all = !attn.tensor<"ij", f32>

// For y = x * w + w, d_w = d_y * x + d_y, summed along the axis that w was broadcast over.
// CHECK-LABEL: attn.program "broadcast"
// CHECK: %[[TERMS:.*]] = attn.map %d_y, %x
// CHECK-NEXT: ^bb0(%[[D:.*]]: f32, %[[X:.*]]: f32)
// CHECK-NEXT: %[[PART:.*]] = arith.mulf %[[D]], %[[X]]
// CHECK-NEXT: arith.addf %[[PART]], %[[D]]
// CHECK: attn.reduce %[[TERMS]] {{.*}} -> !attn.tensor<"j", f32>
attn.program "broadcast" fixed {} {
  %x = attn.input "x" stored f32 : !all
  %w = attn.input "w" stored f32 : !row
  %y = attn.map %x, %w : (!all, !row) -> !all {
  ^bb0(%a: f32, %b: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %product, %b : f32
    attn.yield %sum : f32
  }
  %d_y = attn.input "d_y" stored f32 : !all
  attn.cotangent %y, %d_y : !all, !all
  %d_w = attn.gradient %w : (!row) -> !row
  attn.output %d_w as "d_w" stored f32 : !row
}

// -----

!all = !attn.tensor<"ij", f32>

// CHECK-LABEL: attn.program "unrelated"
// CHECK: %[[ZEROS:.*]] = attn.map : () -> !attn.tensor<"ij", f32>
// CHECK-NEXT: arith.constant 0.0
// CHECK: attn.output %[[ZEROS]]
attn.program "unrelated" fixed {} {
  %x = attn.input "x" stored f32 : !all
  %d_x = attn.gradient %x : (!all) -> !all
  attn.output %d_x as "d_x" stored f32 : !all
}

// -----

!table = !attn.tensor<"A", f32>
!at = !attn.tensor<"ij", i32>
!all = !attn.tensor<"ij", f32>

// The derivative of a square root may be infinite, so a gradient of 0 is kept from meeting it. What
// was gathered is scattered back, by its places and not by its offsets.
// CHECK-LABEL: attn.program "table"
// CHECK: %[[TERMS:.*]] = attn.map %d_y, %{{.*}}
// CHECK-NEXT: ^bb0(%[[D:.*]]: f32, %{{.*}}: f32)
// CHECK: %[[QUOTIENT:.*]] = arith.divf
// CHECK: %[[COUNTS:.*]] = arith.cmpf une, %[[D]]
// CHECK-NEXT: arith.select %[[COUNTS]], %[[QUOTIENT]]
// CHECK: attn.scatter_add %[[TERMS]] places %places diagonal
attn.program "table" fixed {} tables {A = "count"} {
  %table = attn.input "table" stored f32 : !table
  %offsets = attn.input "offsets" stored i32 : !at
  %places = attn.input "places" stored i32 : !at
  %x = attn.gather %table[%offsets] places %places diagonal : !table, !at -> !all
  %y = attn.map %x : (!all) -> !all {
  ^bb0(%a: f32):
    %root = math.sqrt %a : f32
    attn.yield %root : f32
  }
  %d_y = attn.input "d_y" stored f32 : !all
  attn.cotangent %y, %d_y : !all, !all
  %d_table = attn.gradient %table : (!table) -> !table
  attn.output %d_table as "d_table" stored f32 : !table
}

// -----

!all = !attn.tensor<"ij", f32>

attn.program "no_rule" fixed {} {
  %x = attn.input "x" stored f32 : !all
  // expected-error @+1 {{has no derivative rule}}
  %y = "test.unknown"(%x) : (!all) -> !all
  %d_y = attn.input "d_y" stored f32 : !all
  attn.cotangent %y, %d_y : !all, !all
  %d_x = attn.gradient %x : (!all) -> !all
  attn.output %d_x as "d_x" stored f32 : !all
}
