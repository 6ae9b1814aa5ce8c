"""The special tokens that a Hugging Face tokenizer puts around a text, such as CLS and SEP."""

from typing import Any

from python_ops import arguments

Ends = tuple[tuple[int, ...], tuple[int, ...]]
"""The ids before a text, and those after it."""


def has_template(tokenizer: Any) -> bool:
    """True for the tokenizers of `transformers` and of `tokenizers`."""
    return hasattr(tokenizer, "num_special_tokens_to_add") and not hasattr(tokenizer, "text_to_ids")


def special_ids(tokenizer: Any) -> tuple[int, ...]:
    """The template's tokens: all that an empty text gives."""
    return _ids(tokenizer, "", True)


def template_ends(tokenizer: Any) -> Ends:
    """The template in two parts, which also fit around ready ids and around a text that is cut."""
    for setting, instead in ("padding", "batches are padded"), ("truncation", "give max_tokens"):
        if isinstance(getattr(tokenizer, setting, None), dict):
            allowed = f"True or False until the tokenizer's no_{setting}() is called: {instead}"
            arguments.refuse("use_start_end_token", "tokenizer", allowed)
    special = special_ids(tokenizer)
    # A word of its own vocabulary shows where the text goes. Any other word may give no token.
    for word in tokenizer.get_vocab():
        plain = _ids(tokenizer, word, False)
        if plain and set(plain).isdisjoint(special):
            whole = _ids(tokenizer, word, True)
            for cut in range(len(special) + 1):
                if whole == special[:cut] + plain + special[cut:]:
                    return special[:cut], special[cut:]
            break
    allowed = "True or False for a tokenizer whose template does more than surround the text"
    return arguments.refuse("use_start_end_token", "tokenizer", allowed)


def _ids(tokenizer: Any, text: str, special: bool) -> tuple[int, ...]:
    encoded = tokenizer.encode(text, add_special_tokens=special)
    if not hasattr(encoded, "ids"):
        return tuple(encoded)
    return tuple(id_ for id_, real in zip(encoded.ids, encoded.attention_mask, strict=True) if real)
