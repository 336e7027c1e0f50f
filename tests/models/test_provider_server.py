"""The loopback providers are understood by the official SDKs, streamed or not, and refuse what they should."""

import anthropic
import boto3
import openai
import pytest
from botocore.config import Config
from google import genai

from tests.support.providers import KEY, ProviderServer, Say

USER = [{"role": "user", "content": "Where is the ferry?"}]
PARAMETERS = {"type": "object", "properties": {"pier": {"type": "integer"}}}
TEXT, ARGUMENTS = "I will look it up for you.", {"pier": 3}


def look_up(request):
    return request.results[0] if request.results else Say(TEXT, "The timetable will know.", [("find", ARGUMENTS)])


@pytest.fixture
def server():
    with ProviderServer(look_up, models={"prod-chat": "gpt-5-mini"}) as running:
        yield running


def test_anthropics_stream_helper_rebuilds_the_reply_and_its_thinking_must_come_back(server):
    asked = {"model": "claude-sonnet-5", "max_tokens": 99, "tools": [{"name": "find", "input_schema": PARAMETERS}]}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        whole = client.messages.create(messages=USER, **asked)
        with client.messages.stream(messages=USER, **asked) as stream:
            streamed = stream.get_final_message()
        assert (streamed.content[1].text, streamed.content[2].input, streamed.usage) == (TEXT, ARGUMENTS, whole.usage)

        def answer(blocks):
            result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "Pier 3"}
            turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
            return client.messages.create(messages=USER + turns, **asked).content[0].text

        assert answer(streamed.content) == "Pier 3"
        with pytest.raises(anthropic.BadRequestError, match="Expected `thinking`"):
            answer(streamed.content[1:])


def test_openais_stream_helpers_rebuild_the_reply_and_its_reasoning_must_come_back(server):
    function = {"name": "find", "parameters": PARAMETERS}
    asked = {"model": "gpt-5.6-terra", "tools": [{"type": "function", **function}], "store": False}
    with openai.OpenAI(base_url=server.endpoint("openai"), api_key=KEY) as client:
        with client.chat.completions.stream(model="gpt-4o", messages=USER, stream_options={"include_usage": True}) as s:
            chat = s.get_final_completion()
        message = chat.choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == (TEXT, '{"pier": 3}')
        assert chat.usage.total_tokens == sum(server.usage)
        with client.responses.stream(input=USER, include=["reasoning.encrypted_content"], **asked) as stream:
            streamed = stream.get_final_response()
        assert streamed.output_text == TEXT
        result = {"type": "function_call_output", "call_id": streamed.output[-1].call_id, "output": "Pier 3"}
        assert client.responses.create(input=[*USER, *streamed.output, result], **asked).output_text == "Pier 3"
        with pytest.raises(openai.BadRequestError, match="required 'reasoning' item"):
            client.responses.create(input=[*USER, *streamed.output[1:], result], **asked)
        assert len(client.embeddings.create(model="text-embedding-3-small", input=["a", "b"]).data[1].embedding) == 64


def test_geminis_stream_holds_the_reply_and_its_signature_must_come_back(server):
    with genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": server.url}) as client:
        chunks = list(client.models.generate_content_stream(model="gemini-3-flash-preview", contents="Where?"))
        parts = [part for chunk in chunks for part in chunk.parts]
        assert ("".join(part.text or "" for part in parts), parts[-1].function_call.args) == (TEXT, ARGUMENTS)
        assert chunks[-1].usage_metadata.total_token_count == sum(server.usage)
        result = {"function_response": {"name": "find", "response": {"output": "Pier 3"}}}
        turns = [{"role": "model", "parts": parts}, {"role": "user", "parts": [result]}]
        assert client.models.generate_content(model="gemini-3-flash-preview", contents=turns).text == "Pier 3"
        parts[-1].thought_signature = None
        with pytest.raises(genai.errors.ClientError, match="thought_signature"):
            client.models.generate_content(model="gemini-3-flash-preview", contents=turns)


def test_converse_stops_at_the_output_limit_and_bills_it(server):
    credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": "made-up", "region_name": "us-east-1"}
    client = boto3.client(
        "bedrock-runtime", endpoint_url=server.url, config=Config(defaults_mode="legacy"), **credentials
    )
    reply = client.converse(
        modelId="global.anthropic.claude-haiku-4-5-20251001-v1:0",
        messages=[{"role": "user", "content": [{"text": "Where?"}]}],
        inferenceConfig={"maxTokens": 8},
    )
    client.close()
    assert (reply["stopReason"], reply["output"]["message"]["content"][1]) == ("max_tokens", {"text": TEXT[:8]})
    assert server.usd == pytest.approx((2 * 1 + 8 * 5) / 1e6)


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [
        ({"model": "prod-chat", "temperature": 0}, "'temperature' does not support 0"),
        ({"model": "prod-chat", "max_tokens": 50}, "Use 'max_completion_tokens'"),
        ({"model": "gpt-4o", "extra_body": {"top_k": 1}}, "Unknown parameter: 'top_k'"),
        ({"model": "gpt-4o", "extra_headers": {"Authorization": "Bearer wrong"}}, "Incorrect API key"),
        ({"model": "gpt-4"}, "does not exist"),
        ({"model": "gpt-5.6-terra", "tools": [{"type": "function", "function": {"name": "f"}}]}, "use /v1/responses"),
        (
            {
                "model": "gpt-4o",
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "strict": True, "schema": PARAMETERS},
                },
            },
            "'additionalProperties' is required",
        ),
    ],
)
def test_chat_completions_refuses_without_a_bill(server, asked, refusal):
    with (
        openai.OpenAI(base_url=f"{server.url}/openai/v1", api_key=KEY) as client,
        pytest.raises(openai.APIStatusError, match=refusal),
    ):
        client.chat.completions.create(messages=USER, **asked)
    assert (len(server.refused), server.usd) == (1, 0)
