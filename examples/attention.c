/* Causal attention on the CPU, from C. Link with attnc::attnc. */
#include <attnc/attnc.h>

#include <stdio.h>

enum { LENGTH = 3, DIM = 2 };

static int report(void) {
  fprintf(stderr, "attnc: %s\n", attnc_last_error());
  return 1;
}

static DLTensor tensor(float* data) {
  static int64_t shape[] = {1, 1, LENGTH, DIM}; /* batch, heads, length, dim */
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = 4, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

int main(void) {
  /* All keys are alike, so each query gets the mean of the values up to its own. */
  float queries[LENGTH * DIM] = {1, 0, 0, 1, 1, 1};
  float keys[LENGTH * DIM] = {1, 2, 1, 2, 1, 2};
  float values[LENGTH * DIM] = {1, 10, 3, 30, 5, 50};
  float result[LENGTH * DIM];
  const DLTensor q = tensor(queries), k = tensor(keys), v = tensor(values), out = tensor(result);

  attnc_spec* spec = NULL;
  if (attnc_spec_create("{\"causal\": true}", &spec) != ATTNC_OK) return report();
  const attnc_forward_args args = {.size = sizeof args, .q = &q, .k = &k, .v = &v, .out = &out};
  const attnc_status status = attnc_forward(spec, &args);
  attnc_spec_destroy(spec);
  if (status != ATTNC_OK) return report();

  for (int i = 0; i < LENGTH; ++i) printf("%g %g\n", result[i * DIM], result[i * DIM + 1]);
  return 0;
}
