"""Requests and replies as they travel to and from providers, for the calls that the user's own program makes."""

import re

from evaltune.models.wire.anthropic import Messages
from evaltune.models.wire.gemini import GeminiEmbeddings, GenerateContent
from evaltune.models.wire.openai import ChatCompletions, Embeddings, Responses
from evaltune.models.wire.wire_format import WireFormat

FORMATS: dict[str, WireFormat] = {
    wire.name: wire
    for wire in (Messages(), ChatCompletions(), Responses(), Embeddings(), GenerateContent(), GeminiEmbeddings())
}
# The paths of the calls that can be recorded.
RECORDED_PATHS = "|".join(wire.path for wire in FORMATS.values())
# Other paths at which providers charge for a POST.
PAID_PATHS = (
    r"/model/.+/(converse|invoke)[\w-]*$|:(\w*[pP]redict\w*|batchGenerateContent)$|/images/(generations|edits)$"
    r"|/audio/(speech|transcriptions|translations)$|/(completions|batches|rerank|embed|videos|interactions)$"
    r"|/responses/compact$|/threads/(.+/)?runs$|/v\d/chat$|/cachedContents$"
)


def format_at(path: str) -> WireFormat | None:
    return next((wire for wire in FORMATS.values() if re.search(wire.path, path)), None)
