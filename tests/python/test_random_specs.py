import pytest
from harness import assert_same_bits, check, run
from random_specs import RandomSpec, RandomTrainingSpec
from training import check_step

CALLS = 3


@pytest.mark.brief
def test_random_spec(device, spec_number):
    spec = RandomSpec(spec_number, device.dtypes)
    for _ in range(CALLS):
        call = spec.draw_call()
        print(call, end="\n\n")
        result = check(device, *call.tensors, out_layout=call.out_layout, **call.spec)
    assert_same_bits(run(device, *call.tensors, out_layout=call.out_layout, **call.spec), result)


@pytest.mark.brief
def test_random_backward(device, training_number, set_threads):
    spec = RandomTrainingSpec(training_number, device.dtypes)
    set_threads(spec.threads)
    for _ in range(2):
        call = spec.draw_call()
        print(call, f"gradients: {spec.wrt}, in {spec.results}", sep="\n", end="\n\n")
        layouts = spec.results | {"out": call.out_layout}
        check_step(device, *call.tensors, wrt=spec.wrt, layouts=layouts, **call.spec)
