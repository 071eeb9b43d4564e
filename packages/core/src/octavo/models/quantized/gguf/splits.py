"""How byte-level vocabularies cut text into words. A GGUF file holds only the name of its rule."""

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")

SPLITS = {
    **dict.fromkeys(["gpt-2", "phi-2", "mpt", "olmo"], (_GPT2,)),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], (r"\p{N}", _GPT2)),
    **dict.fromkeys([*_LLAMA3, "dbrx", "smaug-bpe"], (_by_letters(r"\p{N}{1,3}"),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "stablelm2"], (_by_letters(r"\p{N}"),)),
    "tekken": (_by_case(r"\p{N}"),),
    "gpt-4o": (_by_case(r"\p{N}{1,3}", _CONTRACTION + "?"),),
}
"""The patterns that cut it, one after the other."""

WHOLE_WORDS = {*_LLAMA3, "tekken"}
"""These take a word that is in the vocabulary whole, whatever the merges say. They start a text with BOS."""
