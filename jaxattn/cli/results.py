"""Run an engine, and print its results as they finish, so that none is lost if it stops early."""

import collections
import contextlib
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

from jaxattn.cli import signals
from jaxattn.cli.prompts import Prompt
from jaxattn.engine.engine import Engine
from jaxattn.engine.scheduler import Request


def note(*words: str) -> None:
    print(*words, file=sys.stderr, flush=True)


class ResultPrinter:
    """Prints in the order of the prompts. `requests` has those that were admitted, by their places in `prompts`."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        requests: Mapping[int, Request],
        decode: Callable[[Sequence[int], Sequence[int]], str],
        *,
        as_json: bool,
    ) -> None:
        self._prompts, self._decode, self._as_json = prompts, decode, as_json
        self._unprinted = collections.deque(requests.items())
        self.answered = 0

    def serve(self, engine: Engine) -> float:
        """Returns the seconds that the steps took. A signal takes effect between steps, and never within a result."""
        with signals.deferred() as check_signals:
            try:
                return self._run(engine, check_signals)
            except BaseException as error:
                self._print_the_finished()
                error.add_note(f"{self.answered} of {len(self._prompts)} prompts were answered")
                raise

    def _run(self, engine: Engine, check_signals: Callable[[], None]) -> float:
        shown = {request: 0 for _, request in self._unprinted}
        total = sum(request.prompt_len + request.max_new_tokens for request in shown)
        seconds = 0.0
        with tqdm(total=total, unit="token", desc="Generating", mininterval=0.2 if sys.stderr.isatty() else 5) as bar:
            while self._unprinted:
                check_signals()
                start = time.perf_counter()
                served = engine.step()
                seconds += time.perf_counter() - start
                assert served
                for request in served:
                    gained = max(_progress(request) - shown[request], 0)
                    shown[request] += gained
                    bar.update(gained)
                while self._unprinted and self._unprinted[0][1].ended:
                    self._print(*self._unprinted.popleft(), numbered=False)
        return seconds

    def _print_the_finished(self) -> None:
        """After a gap, a result's place in the output no longer says whose it is, so it is numbered."""
        after_a_gap = False
        for index, request in self._unprinted:
            if request.ended:
                self._print(index, request, numbered=after_a_gap)
            else:
                after_a_gap = True

    def _print(self, index: int, request: Request, *, numbered: bool) -> None:
        prompt = self._prompts[index]
        if request.ended == "not finite":
            with tqdm.external_write_mode(sys.stderr):
                note(prompt.located(f"jaxattn: error: the model's logits for prompt {index + 1} are not finite"))
            return
        text = self._decode(request.generated, request.tokens[: request.prompt_len])
        if self._as_json:
            record = {"prompt": prompt.text, "token_ids": request.generated, "text": text}
            result = json.dumps({**record, "prompt_number": index + 1} if numbered else record)
        else:
            heading = f"[prompt {index + 1}]\n" if numbered else ""
            result = f"{heading}> {prompt.text}\n{text}\n"
        beside_the_bar = sys.stderr.isatty()
        with tqdm.external_write_mode(sys.stderr) if beside_the_bar else contextlib.nullcontext():
            print(result, flush=True)
        self.answered += 1


def _progress(request: Request) -> int:
    if request.ended:
        return request.prompt_len + request.max_new_tokens
    if len(request.tokens) > request.prompt_len:
        return len(request.tokens)
    return request.lease.length if request.lease else 0
