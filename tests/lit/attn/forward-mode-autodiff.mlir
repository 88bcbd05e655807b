// RUN: %opt %s --forward-mode-autodiff --verify-diagnostics | FileCheck %s

!s = !attn.tensor<"ij", f32>
!v = !attn.tensor<"je", f32>
!out = !attn.tensor<"ie", f32>

// The weighted tangent goes through the second product with no mean taken off. That comes last, as
// a multiple of the saved output.
// CHECK-LABEL: attn.program "softmax"
// CHECK: %[[P:.*]] = attn.softmax
// CHECK: %[[TERMS:.*]] = attn.map %[[P]], %t_s
// CHECK: %[[MEAN:.*]] = attn.reduce %[[TERMS]]
// CHECK: %[[FIRST:.*]] = attn.contract %[[TERMS]], %v
// CHECK: %[[SECOND:.*]] = attn.contract %[[P]], %t_v
// CHECK: %[[SUM:.*]] = attn.map %[[FIRST]], %[[SECOND]]
// CHECK: %[[TANGENT:.*]] = attn.map %[[SUM]], %[[MEAN]], %saved
// CHECK: attn.output %[[TANGENT]]
attn.program "softmax" fixed {} {
  %s = attn.input "s" stored f32 : !s
  %v = attn.input "v" stored f32 : !v
  %p = attn.softmax %s {log2_base = 1.4426950408889634} : !s
  %out = attn.contract %p, %v : (!s, !v) -> !out
  %saved = attn.input "saved" stored f32 : !out
  attn.saved %out, %saved : !out, !out
  %t_s = attn.input "t_s" stored f32 : !s
  %t_v = attn.input "t_v" stored f32 : !v
  attn.input_tangent %s, %t_s : !s, !s
  attn.input_tangent %v, %t_v : !v, !v
  %t_out = attn.tangent %out : !out
  attn.output %t_out as "t_out" stored f32 : !out
}

// -----

!s = !attn.tensor<"ij", f32>

attn.program "squared" fixed {} {
  %s = attn.input "s" stored f32 : !s
  %p = attn.softmax %s {log2_base = 1.0} : !s
  %y = attn.map %p : (!s) -> !s {
  ^bb0(%a: f32):
    %square = arith.mulf %a, %a : f32
    attn.yield %square : f32
  }
  %t_s = attn.input "t_s" stored f32 : !s
  attn.input_tangent %s, %t_s : !s, !s
  // expected-error @below {{must be linear in a softmax's rows}}
  %t_y = attn.tangent %y : !s
}
