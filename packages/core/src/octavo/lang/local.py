"""A program's calls on an LLM of this process."""

import dataclasses
from collections.abc import Generator, Sequence

from octavo.api.base import BaseLLM, gather_all, raise_if_failed
from octavo.api.chat import PreparedChat, prepare_chat
from octavo.api.streams import Events
from octavo.lang.prompt import Message, Prompt, answered, first_change, open_turn
from octavo.text.parts import Part, Text
from octavo_protocol import Delta, Request, SamplingParams


class LocalModel:
    def __init__(self, llm: BaseLLM) -> None:
        self._llm = llm  # Its engine ends with it.
        self._frontend = llm._frontend

    def generate(self, prompt: Prompt, params: SamplingParams) -> Generator[str, None, None]:
        if isinstance(prompt, str):
            yield from self._stream(self._frontend.request(prompt, params))
            return
        chat = self._chat(prompt, params)
        parser = chat.new_parser()  # Leaves out the reasoning, as a server's `content` does.
        for text in self._stream(chat.request):
            yield _said(parser.feed(text))
        yield _said(parser.finish())

    def score(self, prompt: Prompt, choices: Sequence[str]) -> list[list[float]]:
        before, *after = (self._request(answered(prompt, text)) for text in ("", *choices))
        start = first_change([request.prompt_token_ids for request in (before, *after)])
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=start)
        requests = [dataclasses.replace(request, sampling=params) for request in after]
        with Events(self._frontend, requests) as events:
            scored = gather_all(requests, events)
        return [[value for value in done.prompt_logprobs or () if value is not None] for done in scored]

    def _request(self, prompt: Prompt) -> Request:
        return self._frontend.request(prompt) if isinstance(prompt, str) else self._chat(prompt, None).request

    def _chat(self, chat: list[Message], params: SamplingParams | None) -> PreparedChat:
        messages, is_begun = open_turn(chat)
        arguments = {"continue_final_message": True} if is_begun else None
        return prepare_chat(self._frontend, messages, params, template_arguments=arguments)

    def _stream(self, request: Request) -> Generator[str, None, None]:
        with Events(self._frontend, [request]) as events:
            for _, event in events:
                raise_if_failed(event)
                if isinstance(event, Delta):
                    yield event.text


def _said(parts: Sequence[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text))
