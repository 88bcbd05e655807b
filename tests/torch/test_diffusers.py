import torch
from diffusers import UNet2DConditionModel
from support import assert_close, launching

import attnc.torch


def test_a_unet_matches_in_both_directions(make, device):
    unet = UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
    ).to(device)
    sample, text, d_out = make((2, 4, 8, 8), (2, 7, 16), (2, 4, 8, 8))
    padding = torch.arange(7, device=device) < torch.tensor([[7], [4]], device=device)

    def run():
        out = unet(sample, 10, text, encoder_attention_mask=padding).sample
        gradients = torch.autograd.grad(out, (sample, text, *unet.parameters()), d_out)
        return out, *gradients[:2], torch.cat([x.flatten() for x in gradients[2:]])

    expected = run()
    layers = sum(type(module).__name__ == "Attention" for module in unet.modules())
    with attnc.torch.enable(), launching(2 * layers):
        results = run()
    for result, stock in zip(results, expected, strict=True):
        assert_close(result, stock, 1e-4)
