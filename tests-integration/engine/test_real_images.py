"""A published model that takes images, against transformers."""

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_smolvlm_sees_a_red_circle_as_transformers_does():
    picture = Image.new("RGB", (128, 96), "white")
    ImageDraw.Draw(picture).ellipse((34, 18, 94, 78), "red")
    # Low detail is one tile. Otherwise this model scales any picture up to 13 or more.
    parts = [{"type": "image", "image": picture, "detail": "low"}, {"type": "text", "text": "What is this?"}]
    chat = [{"role": "user", "content": parts}]
    with LLM(MODEL, dtype="float32", threads=1) as llm:
        done = llm.chat(chat, SamplingParams(max_tokens=16, temperature=0, prompt_logprobs=0, logprobs=0))

    processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt")
    assert list(done.prompt_token_ids) == inputs["input_ids"][0].tolist()
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    ids = torch.tensor([*done.prompt_token_ids, *done.token_ids])
    with torch.no_grad():
        scores = model(ids[None, :-1], pixel_values=inputs["pixel_values"]).logits[0].log_softmax(-1)
    ours = torch.tensor([*done.prompt_logprobs[1:], *done.logprobs])
    distance = (ours - scores.gather(1, ids[1:, None])[:, 0]).abs().mean()
    print(f"{done.text!r}: {distance:.2g}")
    assert distance < 0.002
    assert scores[-len(done.token_ids) :].argmax(-1).tolist() == list(done.token_ids)
    assert "red" in done.text.lower()
