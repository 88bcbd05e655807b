// RUN: %opt %s --fold-scale | FileCheck %s

// Base 8 of x * c is base 4 of x * (c * 1.5), through a mask too.
// CHECK-LABEL: "scaled"
// CHECK: %[[RATIO:.*]] = arith.constant 1.500000e+00
// CHECK: %[[FACTOR:.*]] = arith.mulf %scale, %[[RATIO]]
// CHECK: attn.map
// CHECK: arith.mulf %{{.*}}, %[[FACTOR]]
// CHECK: attn.softmax {{.*}}log2_base = 2.000000e+00
!scores = !attn.tensor<"ij", f32>
attn.program "scaled" fixed {} {
  %s = attn.input "s" stored f32 : !scores
  %scale = attn.parameter "scale" : f32
  %x = attn.map %s : (!scores) -> !scores {
  ^bb0(%a: f32):
    %scaled = arith.mulf %a, %scale : f32
    attn.yield %scaled : f32
  }
  %masked = attn.mask %x : !scores {
    %keep = "test.value"() : () -> i1
    attn.yield %keep : i1
  }
  %p = attn.softmax %masked {log2_base = 3.0} : !scores
}

// Logits with a bias must round as written.
// CHECK-LABEL: "biased"
// CHECK-NOT: arith.mulf
// CHECK: attn.softmax {{.*}}log2_base = 3.000000e+00
attn.program "biased" fixed {} {
  %s = attn.input "s" stored f32 : !scores
  %bias = attn.input "bias" stored f32 : !scores
  %scale = attn.parameter "scale" : f32
  %x = attn.map %s, %bias : (!scores, !scores) -> !scores {
  ^bb0(%a: f32, %b: f32):
    %sum = math.fma %a, %scale, %b : f32
    attn.yield %sum : f32
  }
  %p = attn.softmax %x {log2_base = 3.0} : !scores
}

// Another reader of the logits needs them as they are.
// CHECK-LABEL: "shared"
// CHECK: arith.mulf %arg{{.*}}, %scale
// CHECK: attn.softmax {{.*}}log2_base = 3.000000e+00
attn.program "shared" fixed {} {
  %s = attn.input "s" stored f32 : !scores
  %scale = attn.parameter "scale" : f32
  %x = attn.map %s : (!scores) -> !scores {
  ^bb0(%a: f32):
    %scaled = arith.mulf %a, %scale : f32
    attn.yield %scaled : f32
  }
  %p = attn.softmax %x {log2_base = 3.0} : !scores
  attn.output %x as "logits" stored f32 : !scores
}
