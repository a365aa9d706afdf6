"""The server's scheduler and intake in this process, with no HTTP."""

import json
import queue
from contextlib import contextmanager

from kvsift import Reader
from kvsift.engine.serving import ServingScheduler
from kvsift.eviction.options import Mode
from kvsift.integrations.loading import handle_of
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import ChatRequest, CompletionRequest
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import NoRepetition
from kvsift.serve.choice import ChoiceDelta
from kvsift.serve.intake import Intake
from kvsift.serve.settings import Defaults, Limits
from kvsift.store.store import Store
from kvsift.text.prompts import Prompts
from support.serving import wait_until

PER_TOKEN = 384


def alone(model, tokenizer, text, count, **options):
    """Returns the answer that a request should get, as a `Reader` gives it with no server."""
    reader = Reader(model, tokenizer, **{"budget": 48} | options)
    return reader.chat().ask(text, max_new_tokens=count).text


class Service:
    def __init__(
        self,
        model,
        tokenizer,
        policy="auto",
        slots=10_000,
        packs=True,
        store=None,
        check_share=0,
        new_tokens=99,
        **mode,
    ):
        """With None for a policy, it has no budget either."""
        plan = Plan.of(policy, policy and 48, None, Mode(**mode))
        defaults = Defaults(
            plan=plan,
            repeat=NoRepetition(),
            names_a_policy=bool(policy),
            reuse_documents=False,
            check_share=check_share,
        )
        limits = Limits(
            cache_bytes=slots * PER_TOKEN,
            budget=None,
            new_tokens=new_tokens,
            batch=8,
            queue=99,
            body_bytes=2**10,
        )
        self.model = handle_of(model, prompts := Prompts(tokenizer))
        self.prompts, self.defaults, self.limits = prompts, defaults, limits
        self.engine = self.model.engine(plan.policy, plan.evicts)
        self.engine.pack_tokens *= packs
        self.scheduler = ServingScheduler(self.engine, limits.cache_bytes, limits.batch)
        self.store = store or Store()
        self.intake = Intake(self.scheduler, self.model, defaults, limits, self.store)
        self.metrics = self.intake.metrics
        self.events, self.jobs, self.on_event = queue.Queue(), [], lambda number: None

    def submit(self, text, **options):
        """Sends a completion request if there is a `prompt`, and otherwise a chat request."""
        kind = CompletionRequest if "prompt" in options else ChatRequest
        body = {"messages": [{"role": "user", "content": text}]} if kind is ChatRequest else {}
        body |= {"temperature": 0} | options
        number = len(self.jobs)

        def send(event):
            self.on_event(number)
            self.events.put((number + getattr(event, "index", 0), event))

        choices = self.intake.choices(kind.parse(json.dumps(body)), send)
        self.jobs += choices
        self.intake.submit(choices)

    def answer(self, **options):
        """Returns the whole answer to one more request, written on this thread."""
        self.submit("When?", **options)
        while self.scheduler.waiting or self.scheduler.running:
            self.scheduler.step()
        merged = ChoiceDelta(0)
        while not self.events.empty():
            _, event = self.events.get()
            if isinstance(event, ApiError):
                raise event
            merged.extend(event)
        return merged

    def metric(self, name):
        return self.metrics.registry.get_sample_value(f"kvsift_{name}")

    def results(self, count=None):
        """Returns each choice's text, or its error's status."""
        results, left = [""] * len(self.jobs), count or len(self.jobs)
        with self.running():
            while left:
                number, event = self.events.get(timeout=60)
                failed = isinstance(event, ApiError)
                results[number] = event.status if failed else results[number] + event.text
                left -= failed or event.finish_reason is not None
        return results

    @contextmanager
    def running(self):
        self.scheduler.open()
        try:
            yield
            wait_until(lambda: self.metric("running_requests") == 0)
        finally:
            self.scheduler.close()
