"""The samples that torch tests its own attention with. None is excluded."""

import pytest
import torch
from support import check, dropout_factors, math_sdpa, scores_of, weigh
from torch.testing._internal.common_methods_invocations import op_db

import attnc.torch

(INFO,) = (info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")


def oracle_with_dropout(q, k, v, *, dropout_p, is_causal, seed):
    """Torch's masks come from another generator, so this applies attnc's."""
    scores = scores_of(q, k)
    if is_causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return weigh(scores, v, dropout_factors(seed, scores.shape, dropout_p, q.device))[0]


@pytest.mark.parametrize("routed", [False, True], ids=["called", "routed"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_samples(device, dtype, routed):
    if (device, dtype) == ("cuda", "float64"):
        pytest.skip("attnc has no f64 on a GPU")
    attend = attnc.torch.scaled_dot_product_attention
    if routed:
        attnc.torch.enable()
        attend = torch.nn.functional.scaled_dot_product_attention

    def seeded(*inputs, **options):
        torch.manual_seed(11)
        return attend(*inputs, **options)

    def oracle(*inputs, **options):
        if options["dropout_p"]:
            return oracle_with_dropout(*inputs, **options, seed=11)
        return math_sdpa(*inputs, **options)

    samples = list(INFO.sample_inputs(device, getattr(torch, dtype), requires_grad=True))
    assert len(samples) >= 25
    for sample in samples:
        options = dict(sample.kwargs)
        masks = [options.pop("attn_mask")] if "attn_mask" in options else []
        # The samples span [-9, 9], and the tolerances are for unit variance.
        inputs = [
            (x / x.std()).detach().requires_grad_() for x in (sample.input, *sample.args, *masks)
        ]
        check(seeded, oracle, *inputs, **options)
