"""A checkpoint recomputes with the attention of its forward, whatever the state at the backward."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, launching
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import attnc
from attnc.torch import disable, enable, is_enabled

SHAPES = [(2, 3, 5, 8)] * 3
SEED = 7


def recompute_gradient(function, x, d_out):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        torch.manual_seed(SEED)
        function(x).backward(d_out)
    return None, x.grad


class ContextCheckpoint(torch.autograd.Function):
    """A reentrant checkpointer, as training libraries define their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, d_out):
        return recompute_gradient(ctx.function, ctx.x, d_out)


class SetupContextCheckpoint(ContextCheckpoint):
    """Its forward has no `ctx`."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs


def checkpoint_outside_the_node(function, x):
    """As a pipeline does, whose recomputation is a node apart from the forward."""
    with torch.no_grad():
        out = function(x)

    class Recompute(ContextCheckpoint):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x = function, x
            return out

    return Recompute.apply(function, x)


def checkpoint_twice(function, x):
    return ContextCheckpoint.apply(lambda x: checkpoint(function, x, use_reentrant=True), x)


CHECKPOINTERS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "context": ContextCheckpoint.apply,
    "setup_context": SetupContextCheckpoint.apply,
    "outside": checkpoint_outside_the_node,
    "nested": checkpoint_twice,
}


def run_on_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def attend_and_value(make):
    q, k, v = make(*SHAPES, requires_grad=False)
    return lambda v: torch_sdpa(q, k, v, dropout_p=0.5), v.requires_grad_()


def run_forward(checkpointer, attend, v):
    """The loss through a checkpoint, and the gradient without one."""
    torch.manual_seed(SEED)
    (expected,) = torch.autograd.grad(attend(v).sum(), v)
    torch.manual_seed(SEED)
    return checkpointer(attend, v).sum(), expected


@pytest.mark.parametrize("backward_state", [enable, disable])
@pytest.mark.parametrize("forward_state", [enable, disable])
@pytest.mark.parametrize("name", CHECKPOINTERS)
def test_recomputation_has_the_forward_mask(attend_and_value, name, forward_state, backward_state):
    attend, v = attend_and_value
    with forward_state():
        loss, expected = run_forward(CHECKPOINTERS[name], attend, v)
    before = attnc.stats()
    with backward_state():
        loss.backward()
    assert_close(v.grad, expected)
    after = attnc.stats()
    assert (after["launches"] > before["launches"]) == (forward_state is enable)
    is_fallback = (forward_state, backward_state) == (disable, enable)
    assert (after["fallbacks"] > before["fallbacks"]) == is_fallback


@pytest.mark.parametrize("name", CHECKPOINTERS)
def test_forward_on_another_thread_while_enabled(attend_and_value, name):
    attend, v = attend_and_value
    enable()
    loss, expected = run_on_thread(run_forward, CHECKPOINTERS[name], attend, v)
    with launching():
        loss.backward()
    assert_close(v.grad, expected)


@pytest.mark.parametrize("name", ["reentrant", "context", "nested"])
def test_forward_on_another_thread_and_backward_after_disable(attend_and_value, name):
    attend, v = attend_and_value
    with enable():
        loss, expected = run_on_thread(run_forward, CHECKPOINTERS[name], attend, v)
    with launching():
        loss.backward()
    assert_close(v.grad, expected)


def test_unknown_forward_state_raises(attend_and_value):
    attend, v = attend_and_value
    with enable():
        loss, _ = run_on_thread(run_forward, SetupContextCheckpoint.apply, attend, v)
    with pytest.raises(attnc.UnsupportedError, match=r"same attnc\.torch\.enable"):
        loss.backward()


def test_recomputation_does_not_affect_other_threads(make):
    q, k, v = make(*SHAPES)
    observed = []

    def count_launches():
        before = attnc.stats()["launches"]
        torch_sdpa(q, k, v)
        return attnc.stats()["launches"] - before, is_enabled()

    def attend(v):
        observed.append(run_on_thread(count_launches))
        return torch_sdpa(q, k, v, dropout_p=0.5)

    with enable():
        loss = checkpoint(attend, v, use_reentrant=True).sum()
    with launching(2):
        loss.backward()
    assert observed == [(1, True), (0, False)]


RESTORING_PROGRAM = """
import gc, torch, attnc.torch
from torch.nn.attention.bias import CausalBias
from torch.utils.checkpoint import CheckpointFunction, checkpoint

def get_state():
    ops = "scaled_dot_product_attention", "_native_multi_head_attention"
    tables = [torch._C._dispatch_dump_table(f"aten::{op}") for op in ops]
    return tables, dict(vars(CheckpointFunction)), CausalBias._dispatch

original = get_state()
q = torch.randn(1, 2, 3, 8, requires_grad=True)
for use_reentrant in True, False:
    with attnc.torch.enable():
        attend = torch.nn.functional.scaled_dot_product_attention
        checkpoint(attend, q, q, q, None, 0.5, use_reentrant=use_reentrant).sum().backward()
        gc.collect()
    assert get_state() == original
"""


@pytest.mark.cpu
def test_disable_restores_torch_once_the_graph_is_freed():
    subprocess.run([sys.executable, "-c", RESTORING_PROGRAM], check=True, timeout=300)
