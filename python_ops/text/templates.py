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
    return encoded_ids(tokenizer, "", True)


def template_ends(tokenizer: Any, asked: bool | str) -> Ends:
    """The template in two parts, which also fit around ready ids and around a text that is cut."""
    if isinstance(getattr(tokenizer, "truncation", None), dict):
        allowed = "False until the tokenizer's no_truncation() is called: give max_tokens"
        arguments.refuse("use_start_end_token", asked, allowed)
    special = special_ids(tokenizer)
    # A word of its own vocabulary shows where the text goes. Any other word may give no token.
    for word in tokenizer.get_vocab():
        plain = encoded_ids(tokenizer, word, False)
        if plain and set(plain).isdisjoint(special):
            whole = encoded_ids(tokenizer, word, True)
            for cut in range(len(special) + 1):
                if whole == special[:cut] + plain + special[cut:]:
                    return special[:cut], special[cut:]
            break
    allowed = "False for a tokenizer whose template does more than surround the text"
    return arguments.refuse("use_start_end_token", asked, allowed)


def encoded_ids(tokenizer: Any, text: str, special: bool) -> tuple[int, ...]:
    """Without the padding that a tokenizer of `tokenizers` may be set to add."""
    encoded = tokenizer.encode(text, add_special_tokens=special)
    if not hasattr(encoded, "ids"):
        return tuple(encoded)
    return tuple(id_ for id_, real in zip(encoded.ids, encoded.attention_mask, strict=True) if real)
