"""Every family that takes images, against transformers."""

import pytest
import torch
from seeing_models import CASES, IMAGE, noise

from octavo import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, prompt_logprobs=0, logprobs=0)
SIZES = [[(50, 31), (24, 70)], [(200, 150), (32, 32)], [(1, 1), (3, 3)], [(300, 3)], []]


def chat_of(images):
    parts = [{"type": "image", "image": image} for image in images]
    return [
        {"role": "user", "content": [{"type": "text", "text": "What is"}, *parts[:1]]},
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        {"role": "user", "content": [*parts[1:], {"type": "text", "text": "And this?"}]},
    ]


def their_scores(model, inputs, answer):
    ids = torch.cat([inputs.pop("input_ids"), torch.tensor([answer])], 1)
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
        model.model.rope_deltas = None
    with torch.no_grad():
        return model(ids, **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize(("case", "device"), [*((case, "cpu") for case in CASES), ("qwen2_vl", "reference")])
def test_float32_agrees_with_transformers(seeing, case, device):
    folder, model, processor = seeing(case)
    # transformers would take an image token in the answer for the place of one more image.
    params = SamplingParams(**vars(PARAMS) | {"logit_bias": {IMAGE: -100}})
    with LLM(folder, device=device, max_batch_tokens=23, threads=1) as llm:
        for sizes in SIZES:
            chat = chat_of([noise(*size) for size in sizes])
            done = llm.chat(chat, params)
            inputs = processor.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            assert list(done.prompt_token_ids) == inputs["input_ids"][0].tolist()
            ours = torch.tensor(done.prompt_logprobs[1:] + done.logprobs)
            assert (ours - their_scores(model, inputs, done.token_ids)).abs().mean() < 1e-4
