"""Shortens a text for a reader."""


def clipped(text: str, chars: int) -> str:
    if len(text) <= chars:
        return text
    return f"{text[: chars * 2 // 3]} [… {len(text) - chars} characters left out …] {text[-(chars // 3) :]}"
