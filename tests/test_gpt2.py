import json

import numpy as np
import pytest
import torch
from agents import SHARED, needs_shared

import worldprobe as wp


@pytest.mark.heavy
@needs_shared("reference/ioi.json")
def test_the_head_patching_matrix():
    from transformers import AutoModelForCausalLM

    reference = json.loads((SHARED / "reference/ioi.json").read_text())
    clean, corrupted, answers = (
        torch.tensor(reference[f"{name}_token_ids"]) for name in ("clean", "corrupted", "answer")
    )
    model = AutoModelForCausalLM.from_pretrained(reference["model"]).eval()

    def difference(output):
        right, wrong = output.logits[:, -1].gather(1, answers).T
        return right - wrong

    heads = wp.Layer("transformer.h.*.attn.c_proj", side="input", each=64)
    result = wp.patch(wp.Forward(model, corrupted, difference), heads, source=clean, both_ways=False)
    assert np.abs(result.matrix() - reference["matrix"]).max() < 1e-4
    assert "transformer.h.10.attn.c_proj input[448:512]" in str(result.shown[0].site)
    estimate = wp.attribute(wp.Forward(model, corrupted, difference), heads, source=clean)
    assert np.corrcoef(estimate.matrix().ravel(), np.ravel(reference["matrix"]))[0, 1] > 0.9
