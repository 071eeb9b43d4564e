"""The blocking API."""

import os
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

from octavo.api.base import BaseLLM, Params, gather_all, raise_if_failed
from octavo.api.chat import prepare_chat
from octavo.api.completion import Completion, split_turns
from octavo.api.frontend import Messages, Prompt, Weights
from octavo.api.streams import Events
from octavo.text.tools import ToolChoice, Tools
from octavo_protocol import Delta, Request, SamplingParams


class LLM(BaseLLM):
    """A loaded model. Calls from several threads are batched together."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        lora: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[Completion]:
        """Continues each prompt, text or token ids. Always returns a list, in the prompts' order."""
        return self._complete(
            self._requests(prompts, params, lora=lora, priority=priority, cache_salt=cache_salt)
        )

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Completion:
        """The assistant's next turn. Messages and tools are as in OpenAI's Chat Completions."""
        chat = prepare_chat(
            self._frontend,
            messages,
            params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_arguments=chat_template_kwargs,
            lora=lora,
            priority=priority,
            cache_salt=cache_salt,
        )
        return split_turns(self._complete([chat.request])[0], chat.new_parser)

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Generator[Delta, None, None]:
        """The answer to a prompt or a chat, as it is made. Closing the generator stops the work."""
        request = self._stream_request(
            prompt, params, chat_template_kwargs, lora=lora, priority=priority, cache_salt=cache_salt
        )
        with Events(self._frontend, [request]) as events:
            for _, event in events:
                raise_if_failed(event)
                if isinstance(event, Delta):
                    yield event

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a PEFT folder or hub name, which requests then choose with `lora=name`."""
        self._frontend.load_lora(name, os.fspath(path))

    def unload_lora(self, name: str) -> None:
        """Requests that are using it still finish."""
        self._frontend.unload_lora(name)

    def update_weights(self, source: Weights) -> None:
        """Takes all new weights from a folder, or from tensors by name, once the open requests have ended.

        The prefix cache is dropped. If it raises, the old weights stay.
        """
        self._frontend.update_weights(source)

    def _complete(self, requests: list[Request]) -> list[Completion]:
        with Events(self._frontend, requests) as events:
            return gather_all(requests, events)
