"""`octavo eval`: the engine as one of lm-eval's models."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from pydantic import ValidationError
from tqdm import tqdm

from octavo.api.base import gather_all
from octavo.api.completion import Completion
from octavo.api.frontend import Frontend
from octavo.api.streams import Events, Tagged
from octavo.bench.load import Json
from octavo.config.settings import EngineSettings
from octavo_protocol import End, OctavoError, SamplingParams

_AT_ONCE = 4096
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"}
_NEUTRAL = {"num_beams": 1}

log = logging.getLogger(__name__)


def evaluate(
    model: str, settings: EngineSettings, tasks: list[str], include_path: Path | None, **options: Any
) -> tuple[Json, str]:
    """lm-eval's results, and its table of them."""
    manager = TaskManager(include_path=include_path and str(include_path))
    if unknown := [task for task in tasks if not manager.match_tasks([task])]:
        raise OctavoError.invalid(f"no task is named {unknown[0]!r}. `lm_eval ls tasks` lists them.")
    frontend = Frontend(model, settings, own_process=True)
    try:
        frontend.adapters.use_the_only_one()
        chosen = manager.match_tasks(tasks)
        results = simple_evaluate(
            HarnessModel(frontend, model), tasks=chosen, task_manager=manager, **options
        )
    except (ValueError, OSError) as error:  # Such as a data set that cannot be had, or a task that runs code.
        raise OctavoError.invalid(f"lm-eval: {error}") from error
    finally:
        frontend.close()
    return json.loads(json.dumps(results, default=utils.handle_non_serializable)), utils.make_table(results)


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, frontend: Frontend, name: str) -> None:
        super().__init__()
        self.tokenizer = frontend.tokenizer.hf
        self._frontend = frontend
        self._name = name
        self._context = frontend.info.max_context
        self._has_cut = False

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._frontend.tokenizer.encode(string, add_special_tokens is not False)

    def apply_chat_template(self, chat_history: list[Json], add_generation_prompt: bool = True) -> str:
        return self._frontend.tokenizer.render_chat(
            chat_history, continue_final_message=not add_generation_prompt
        )

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        asks = []
        for _, context, continuation in requests:
            ids = self._fit(context + continuation, self._context)
            if len(continuation) >= len(ids):
                raise OctavoError.invalid(f"a continuation fills the context of {self._context}. Raise it.")
            start = len(ids) - len(continuation)
            asks.append((ids, SamplingParams(max_tokens=0, prompt_logprobs=1, prompt_logprobs_start=start)))
        scores = [(0.0, True)] * len(asks)
        for place, done in self._complete(asks):
            pairs = zip(done.prompt_logprobs or (), done.prompt_top_logprobs or (), strict=True)
            scored = [(logprob, max(top.values())) for logprob, top in pairs if logprob is not None and top]
            scores[place] = sum(own for own, _ in scored), all(own == best for own, best in scored)
        return scores

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [
            (place, *utils.make_disjoint_window(window))
            for place, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self._context - 1, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        for window, score in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[window[0]] += score[0]
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        asks = []
        for request in requests:
            params = _sampling(normalize_gen_kwargs(request.args[1]))
            if (room := self._context - (params.max_tokens or 0)) < 1:
                raise OctavoError.invalid(f"a task's answers fill the context of {self._context}. Raise it.")
            asks.append((self._fit(self.tok_encode(request.args[0]), room), params))
        texts = [""] * len(asks)
        for place, done in self._complete(asks):
            texts[place] = done.text
        return texts

    def _fit(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room and not self._has_cut:
            self._has_cut = True
            log.warning("Prompts that do not fit the context of %d lose their beginning.", self._context)
        return ids[-room:]

    def _complete(self, asks: list[tuple[list[int], SamplingParams]]) -> Iterator[tuple[int, Completion]]:
        """In the order of the prompts' tokens, so that a common beginning is computed once."""
        order = sorted(range(len(asks)), key=lambda place: asks[place][0])
        with tqdm(total=len(asks), desc="Requests", disable=None) as bar:
            for start in range(0, len(order), _AT_ONCE):
                places = order[start : start + _AT_ONCE]
                requests = [self._frontend.request(*asks[place]) for place in places]
                arrived: list[Tagged] = []
                with Events(self._frontend, requests) as events:
                    for tagged in events:
                        arrived.append(tagged)
                        bar.update(isinstance(tagged[1], End))
                yield from zip(places, gather_all(requests, arrived), strict=True)


def _sampling(asked: Json) -> SamplingParams:
    own = {name: value for name, value in asked.items() if name in _SAMPLING}
    for name in asked.keys() - own.keys() - {"do_sample", "until", "max_gen_toks"}:
        if asked[name] != _NEUTRAL.get(name):
            raise OctavoError.invalid(f"a task generates with {name}, which is not supported. Leave it out.")
    if not asked["do_sample"]:
        own["temperature"] = 0
    try:
        return SamplingParams(
            max_tokens=asked["max_gen_toks"], stop=tuple(filter(None, asked["until"])), **own
        )
    except ValidationError as error:
        raise OctavoError.from_validation(error) from None
