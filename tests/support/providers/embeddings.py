"""OpenAI's embeddings. Texts that share words get vectors that lie close together."""

import base64
import math
import re
import struct
import zlib

from tests.support.providers.chat import check_fields, error
from tests.support.providers.exchange import Message, Refused

__all__ = ["error", "read", "reply"]


def read(request):
    check_fields(request.body, {"model", "input", "encoding_format", "dimensions", "user"})
    given = request.body.get("input")
    texts = given if isinstance(given, list) else [given]
    if not 0 < len(texts) <= 2048 or not all(texts):
        raise Refused("'$.input' is invalid. Please check the API reference.", "input")
    request.messages = [Message("user", str(text)) for text in texts]


def reply(request, say):
    vectors = [_vector(message.text, request.body.get("dimensions") or 64) for message in request.messages]
    if request.body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": say.prompt_tokens, "total_tokens": say.prompt_tokens}
    return {"object": "list", "model": request.model, "data": data, "usage": usage}


def _vector(text, size):
    counts = [0] * size
    for word in re.findall(r"\w+", text.lower()) or [text]:
        counts[zlib.crc32(word.encode()) % size] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]
