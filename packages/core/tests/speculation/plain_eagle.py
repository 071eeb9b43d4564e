"""EAGLE and EAGLE-3 in plain torch, with nothing of the engine's: to train heads, and as their oracle."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch.nn import functional

HIDDEN, HEADS, KV_HEADS, SIZE, MLP, THETA, EPSILON = 48, 4, 2, 12, 96, 500.0, 1e-5


def rms(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight


def rotate(x, first):
    """[batch, heads, tokens, size], from position `first`."""
    angles = torch.outer(torch.arange(x.shape[2]) + first, THETA ** -(torch.arange(0, SIZE, 2) / SIZE))
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


@dataclass
class Head:
    model: object
    weights: dict
    taps: tuple = ()
    """Of EAGLE-3, with the model's id for each of its logits."""
    ids: torch.Tensor = None
    norm_before_residual: bool = False

    @classmethod
    def new(cls, model, taps=(), ids=None):
        torch.manual_seed(0)
        layer, width = ("midlayer", 2 * HIDDEN) if taps else ("layers.0", HIDDEN)
        shapes = {
            "fc": (HIDDEN, (3 if taps else 2) * HIDDEN),
            f"{layer}.self_attn.q_proj": (HEADS * SIZE, width),
            f"{layer}.self_attn.k_proj": (KV_HEADS * SIZE, width),
            f"{layer}.self_attn.v_proj": (KV_HEADS * SIZE, width),
            f"{layer}.self_attn.o_proj": (HIDDEN, HEADS * SIZE),
            f"{layer}.mlp.gate_proj": (MLP, HIDDEN),
            f"{layer}.mlp.up_proj": (MLP, HIDDEN),
            f"{layer}.mlp.down_proj": (HIDDEN, MLP),
        } | ({"lm_head": (len(ids), HIDDEN)} if taps else {})
        weights = {f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        norms = [f"{layer}.post_attention_layernorm"]
        if taps:
            norms += ["norm", "midlayer.hidden_norm", "midlayer.input_layernorm"]
            weights["fc.weight"] /= 10
        else:
            weights["fc.bias"] = torch.randn(HIDDEN) / 4
        return cls(model, weights | {f"{name}.weight": torch.rand(HIDDEN) + 0.5 for name in norms}, taps, ids)

    @torch.no_grad()
    def features(self, tokens):
        states = self.model(tokens, output_hidden_states=True).hidden_states
        return torch.cat([states[tap] for tap in self.taps], -1) if self.taps else states[-1]

    def fuse(self, features):
        return features @ self.weights["fc.weight"].T if self.taps else features

    def forward(self, hidden, following, first=0):
        """From some positions' states and the tokens after them, to the next states and their logits."""

        def part(name):
            return self.weights[f"{'midlayer' if self.taps else 'layers.0'}.{name}.weight"]

        table = self.weights.get("embed_tokens.weight", self.model.model.embed_tokens.weight.detach())
        if self.taps:
            normed = rms(hidden, part("hidden_norm"))
            x = torch.cat([rms(table[following], part("input_layernorm")), normed], -1)
            hidden = normed if self.norm_before_residual else hidden
        else:
            both = torch.cat([table[following], hidden], -1)
            x = hidden = functional.linear(both, self.weights["fc.weight"], self.weights["fc.bias"])
        q, k, v = (
            (x @ part(f"self_attn.{one}_proj").T).unflatten(2, (-1, SIZE)).transpose(1, 2) for one in "qkv"
        )
        attended = functional.scaled_dot_product_attention(
            rotate(q, first), rotate(k, first), v, is_causal=True, enable_gqa=True
        )
        hidden = hidden + attended.transpose(1, 2).flatten(2) @ part("self_attn.o_proj").T
        x = rms(hidden, part("post_attention_layernorm"))
        x = functional.silu(x @ part("mlp.gate_proj").T) * (x @ part("mlp.up_proj").T)
        hidden = hidden + x @ part("mlp.down_proj").T
        if self.taps:
            return hidden, rms(hidden, self.weights["norm.weight"]) @ self.weights["lm_head.weight"].T
        return hidden, hidden @ self.model.lm_head.weight.detach().T

    def train(self, tokens, prompt_length, steps=60):
        """To continue these very texts, from the model's states and from its own."""
        features = self.features(tokens)
        labels = (
            tokens[:, 2:] if self.ids is None else torch.searchsorted(self.ids, tokens[:, 2:].contiguous())
        )
        optimizer = torch.optim.Adam([weight.requires_grad_() for weight in self.weights.values()], 0.01)
        for _ in range(steps):
            hidden, loss = self.fuse(features[:, :-2]), 0
            for _ in range(2):
                state, logits = self.forward(hidden, tokens[:, 1:-1])
                answer = slice(prompt_length - 2, None)
                loss += functional.cross_entropy(logits[:, answer].transpose(1, 2), labels[:, answer])
                if not self.taps:
                    loss += functional.smooth_l1_loss(state, features[:, 1:-1])
                hidden = torch.cat([hidden[:, :prompt_length], state[:, prompt_length - 1 : -1]], 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.weights = {name: weight.detach() for name, weight in self.weights.items()}
        return self

    @torch.no_grad()
    def draft(self, tokens, length, first=0):
        """Greedy, from the positions from `first` on."""
        tokens = list(tokens)
        hidden = self.fuse(self.features(torch.tensor([tokens[:-1]])))[:, first:]
        for _ in range(length):
            state, logits = self.forward(hidden, torch.tensor([tokens[first + 1 :]]), first)
            best = logits[0, -1].argmax()
            tokens.append(int(best if self.ids is None else self.ids[best]))
            hidden = torch.cat([hidden, state[:, -1:]], 1)
        return tokens[-length:]

    def save(self, folder, layout="original", more=None, **changes):
        vocab_size = self.model.config.vocab_size
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": HIDDEN,
            "intermediate_size": MLP,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "num_hidden_layers": 1,
            "max_position_embeddings": 16,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "rope_scaling": None,
            "vocab_size": vocab_size,
        }
        tensors = dict(self.weights)
        if self.taps:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(vocab_size), self.ids)
        else:
            tensors["embed_tokens.weight"] = self.model.model.embed_tokens.weight.detach()
        if layout == "specforge":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]}
        if layout == "speculators":
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
            config = {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": config,
                "norm_before_residual": self.norm_before_residual,
                "target_hidden_size": None,
                "eagle_aux_hidden_state_layer_ids": self.taps,
            }
        config |= {"draft_vocab_size": len(self.ids)} if self.taps else {}
        (folder / "config.json").write_text(json.dumps(config | changes))
        if layout == "original":
            torch.save(tensors | (more or {}), folder / "pytorch_model.bin")
        else:
            save_file(tensors | (more or {}), folder / "model.safetensors")
        return str(folder)
