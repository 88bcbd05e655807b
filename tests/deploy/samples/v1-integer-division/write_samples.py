"""Wrote the files in this directory, with attnc 0.1.0 and torch 2.11."""

import os
import subprocess
import sys

import torch

import attnc.torch

# Every quotient but the last is floored, the first because `depth` is an integer tensor.
SCORE = "s + depth[j] / 2 - (h + 1) * 5 / 3 / 2 * exp2(-(j / 4)) + s / 3"


class Model(torch.nn.Module):
    def forward(self, q, k, v, depth):
        return attnc.torch.attention(q, k, v, score=SCORE, tensors={"depth": depth})


def run_command(*arguments):
    environment = os.environ | {"ATTNC_TUNING_DIR": "records"}
    subprocess.run([sys.executable, "-m", "attnc", *arguments], env=environment, check=True)


if __name__ == "__main__":
    inputs = (*torch.zeros(3, 1, 2, 9, 4).clone().unbind(), torch.zeros(9, dtype=torch.int32))
    os.environ["ATTNC_RECORD_SPECS"] = "specs"
    Model()(*inputs)
    del os.environ["ATTNC_RECORD_SPECS"]
    program = torch.export.export(Model(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, "model.pt2")
    torch.onnx.export(program, f="model.onnx", external_data=False)
    run_command("tune", "specs", "--budget", "2")
    run_command("build", "specs", "--target", "cpu:portable", "-o", "model.attnc")
