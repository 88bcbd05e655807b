// RUN: %opt %s --verify-diagnostics

// expected-error @+1 {{axis i is named twice}}
"test.values"() : () -> !attn.tensor<"iji", f32>

// -----

!id = !attn.tensor<"id", f32>
!ij = !attn.tensor<"ij", f32>
!je = !attn.tensor<"je", f32>
%a, %b = "test.values"() : () -> (!id, !je)
// expected-error @+1 {{must sum over some axes, which both factors have}}
%c = attn.contract %a, %b : (!id, !je) -> !ij

// -----

!id = !attn.tensor<"id", f32>
!jd = !attn.tensor<"jd", f32>
!xij = !attn.tensor<"xij", f32>
%a, %b = "test.values"() : () -> (!id, !jd)
// expected-error @+1 {{has axes that neither factor has: x}}
%c = attn.contract %a, %b : (!id, !jd) -> !xij

// -----

!ij = !attn.tensor<"ij", f32>
%a = "test.values"() : () -> !ij
// expected-error @+1 {{needs one region argument for each input, of its element type}}
%b = attn.map %a : (!ij) -> !ij {
^bb0(%x: f64):
  attn.yield %x : f64
}

// -----

!bij = !attn.tensor<"bij", f32>
!ij = !attn.tensor<"ij", f32>
%a = "test.values"() : () -> !bij
// expected-error @+1 {{drops axes of an input: b}}
%b = attn.map %a : (!bij) -> !ij {
^bb0(%x: f32):
  attn.yield %x : f32
}

// -----

!ij = !attn.tensor<"ij", f32>
%a, %x = "test.values"() : () -> (!ij, f32)
// expected-error @+1 {{must yield 'i1'}}
%b = attn.mask %a : !ij {
  attn.yield %x : f32
}

// -----

!ij = !attn.tensor<"ij", f32>
%a, %keep = "test.values"() : () -> (!ij, i1)
// expected-error @+1 {{may be used only by a mask or a softmax}}
%b = attn.mask %a : !ij {
  attn.yield %keep : i1
}
"test.use"(%b) : (!ij) -> ()

// -----

!ij = !attn.tensor<"ij", f32>
%a, %keep = "test.values"() : () -> (!ij, i1)
%b = attn.mask %a : !ij {
  // expected-error @+1 {{names no axis of the result: d}}
  %d = attn.index "d"
  attn.yield %keep : i1
}
