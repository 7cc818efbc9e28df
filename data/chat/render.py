"""Renders conversations with Jinja2, set up as transformers sets it up, and says which parts are the assistant's.

shardwise has this script built in, and runs it as a child process. Each line of input gets one line of output, and
both are JSON. The first line has the templates and their variables, and each later one a conversation.

A template that has {% generation %} marks says itself what the assistant writes. For any other, each loop is made to
report the message that it is at, so that every piece of output has an owner. A turn is what an assistant's message
owns, without the header that a generation prompt would supply. Both ways are checked on a stand-in for the
conversation, whose every text is a word of its own.
"""

import bisect
import functools
import json
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

LONGEST_TEXT = 128 << 20
MOST_MEMORY = 4 << 30
MOST_SECONDS = 20  # of processor time, for one conversation
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# A marker, a word or a single character. Two texts are never said to agree on half of one.
ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)

Message = dict[str, Any]
Variables = dict[str, Any]
Span = tuple[int, int, int]  # a message's number, and where its text starts and ends
Way = Callable[["Rendering", list[Message], Variables], list[Span]]

QUESTION: Message = {"role": "user", "content": "?"}
CALL: Message = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"x": 1}}}


class RefusalError(Exception):
    """Its text follows "FILE: line N: "."""


@dataclass
class Rendering:
    """One run of a template, with what its loops and marks reported on the way."""

    numbers: dict[int, int]  # of the messages, by their id()
    text: str = ""
    length: int = 0
    owners: list[int] = field(default_factory=lambda: [-1])  # one for each open loop; -1 is no message
    pieces: list[Span] = field(default_factory=list)
    marks: list[tuple[int, int, str]] = field(default_factory=list)  # the owner, the start and the text


@dataclass
class Verdict:
    """What holds for all conversations of one shape."""

    way: Way
    ignored: list[str]  # fields that the template never mentions
    left_out: list[tuple[str, str]]  # what the template drops, and the name that allows that in data.ignore_fields


class GenerationMarks(Extension):
    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("mark"), [], [], body).set_lineno(line)

    @jinja2.pass_context
    def mark(self, context: Any, caller: Callable[[], str]) -> str:
        text = caller()
        run: Rendering = context.environment.rendering
        run.marks.append((run.owners[-1], run.length, text))
        return text


class ReportingLoops(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        def report(what: str, value: nodes.Expr) -> nodes.ExprStmt:
            return nodes.ExprStmt(nodes.Filter(value, what, [], [], None, None), lineno=loop.lineno)

        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        loop.body.insert(0, report("loop is at", nodes.Name(loop.target.name, "load")))
        return [report("loop opens", nodes.ContextReference()), loop, report("loop closes", nodes.ContextReference())]


class Environment(ImmutableSandboxedEnvironment):
    rendering: Rendering

    def __init__(self, today: str) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationMarks, loopcontrols])
        self.filters["tojson"] = to_json
        self.globals["raise_exception"] = raise_exception
        self.globals["strftime_now"] = lambda layout: formatted_date(today, layout)
        self.filters["loop opens"] = lambda _: self.rendering.owners.append(self.rendering.owners[-1])
        self.filters["loop is at"] = self.note_owner
        self.filters["loop closes"] = lambda _: self.rendering.owners.pop()

    def note_owner(self, value: object) -> None:
        owners = self.rendering.owners
        owners[-1] = self.rendering.numbers.get(id(value), owners[-2])


def to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def formatted_date(today: str, layout: str) -> str:
    usual = "%d %b %Y"
    return today if layout == usual else datetime.strptime(today, usual).strftime(layout)


def shared_start(header: str, text: str) -> int:
    """The length of what `text` shares with the start of `header`."""
    length = 0
    for ours, theirs in zip(ATOM.finditer(header), ATOM.finditer(text)):
        if ours[0] != theirs[0]:
            break
        length = theirs.end()
    return length


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def with_arguments_as_text(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}


def word(number: int, name: str) -> str:
    return f"Qz{number}{name[:2]}{len(name)}zQ"


def stand_in(value: Any, text: str) -> Any:
    """The same structure, with `text` for each name and text in it."""
    if isinstance(value, list):
        return [stand_in(member, text) for member in value]
    if isinstance(value, dict):
        worded = ("name", "text", "title", "function")
        return {key: stand_in(member, text) if key in worded else member for key, member in value.items()}
    return text if isinstance(value, str) and value else value


class Template:
    def __init__(self, source: str, variables: Variables, today: str) -> None:
        self.environment = Environment(today)
        tree = self.environment.parse(source)
        calls = tree.find_all(nodes.ExtensionAttribute)
        self.has_marks = any(call.name == "mark" for call in calls)
        self.mentions = {node.name for node in tree.find_all(nodes.Name)}
        self.mentions |= {node.attr for node in tree.find_all(nodes.Getattr)}
        self.mentions |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        tree = ReportingLoops().visit(tree)
        self.template = self.environment.from_string(tree.set_environment(self.environment))
        self.variables = {"tools": None, "documents": None, **variables}
        self.headers: dict[str, tuple[str, bool]] = {}
        self.checked: dict[object, Verdict] = {}
        self.takes_parts = self.shows_parts()

    def render(self, messages: list[Message], variables: Variables, prompt: bool = False) -> Rendering:
        run = self.environment.rendering = Rendering({id(message): at for at, message in enumerate(messages)})
        texts = []
        for text in self.template.generate(
            {**self.variables, **variables, "messages": messages, "add_generation_prompt": prompt}
        ):
            texts.append(text)
            start, owner = run.length, run.owners[-1]
            run.length += len(text)
            if run.length > LONGEST_TEXT:
                raise RefusalError("the chat template makes over 128 Mi characters of it.")
            if run.pieces and run.pieces[-1][0] == owner:
                start = run.pieces.pop()[1]
            run.pieces.append((owner, start, run.length))
        run.text = "".join(texts)
        return run

    def shows_parts(self) -> bool:
        messages = [{"role": role, "content": as_parts(word(0, role))} for role in ("user", "assistant")]
        try:
            text = self.render(messages, {}).text
        except Exception:
            return False
        return word(0, "user") in text and word(0, "assistant") in text and "'type'" not in text

    @functools.cache  # noqa: B019 (a template lasts as long as the process)
    def takes_call_without_text(self, *content: tuple[str, None]) -> bool:
        messages: list[Message] = [QUESTION, {"role": "assistant", "tool_calls": [CALL], **dict(content)}]
        try:
            return "None" not in self.render(messages, {}).text
        except Exception:
            return False

    @functools.cached_property
    def needs_arguments_as_text(self) -> bool:
        """Whether it fails on a call's arguments as an object, and takes them as JSON within a string."""

        def takes(call: Message) -> bool:
            try:
                self.render([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], {})
            except Exception:
                return False
            return True

        return not takes(CALL) and takes(with_arguments_as_text(CALL))

    def prepare(self, message: Message) -> Message:
        if message.get("tool_calls") and self.needs_arguments_as_text:
            message["tool_calls"] = [with_arguments_as_text(call) for call in message["tool_calls"]]
        content = message.get("content")
        # A call may have null for its text, or no such field. Many templates would fail on that, or write "None".
        if content is None and not self.takes_call_without_text(*[("content", None)] * ("content" in message)):
            message["content"] = ""
        if isinstance(content, list) and not self.takes_parts:
            message["content"] = "".join(part["text"] for part in content)
        # As in transformers, a template finds the reasoning under either of its usual names.
        reasoning = next((message[name] for name in REASONING_FIELDS if name in message), None)
        return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}

    def header(self, variables: Variables) -> tuple[str, bool]:
        """What opens an assistant's turn, and whether more than white space closes it."""
        options = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
        key = json.dumps(options) if options else ""
        if key not in self.headers:
            wrap = as_parts if self.takes_parts else str
            messages = [{"role": role, "content": wrap(word(0, role))} for role in ("user", "assistant")]
            asked, prompted = (self.render(messages[:1], options, prompt).text for prompt in (False, True))
            answered = self.render(messages, options)
            before, _, after = answered.text.partition(word(0, "assistant"))
            if prompted != asked:
                opening = prompted[shared_start(asked, prompted) :]
            else:
                # The template has no generation prompt, or always writes it. All before an answer's text is its header.
                starts = [start for owner, start, _ in answered.pieces if owner == 1 and start <= len(before)]
                opening = before[starts[-1] if starts else shared_start(asked, before) :].rstrip(" ")
            self.headers = {key: (opening.lstrip(), bool(after.strip()))}
        return self.headers[key]

    @functools.cached_property
    def end_of_results(self) -> str:
        """What closes the results of tools, in a template that writes this only once it is at the next answer."""
        messages: list[Message] = [
            QUESTION,
            {"role": "assistant", "content": ""},
            {"role": "tool", "content": "1"},
            {"role": "assistant", "content": "."},
        ]
        try:
            before, run = self.render(messages[:-1], {}).text, self.render(messages, {})
        except Exception:
            return ""
        starts = [start for owner, start, _ in run.pieces if owner == len(messages) - 1]
        return before[starts[0] :] if starts and run.text.startswith(before) else ""

    def trimmed(self, text: str, span: Span, variables: Variables) -> Span:
        number, start, end = span
        header, has_closing = self.header(variables)
        if text.startswith(self.end_of_results, start, end):
            start += len(self.end_of_results)
        turn = text[start:end]
        if shared := shared_start(header, turn.lstrip()):
            start += len(turn) - len(turn.lstrip()) + shared
        return number, start, max(start, end - (len(turn) - len(turn.rstrip()) if has_closing else 0))

    def by_marks(self, run: Rendering, messages: list[Message], _: Variables) -> list[Span]:
        spans = []
        for owner, start, text in run.marks:
            # A mark in a macro is reached before the macro's earlier output has arrived.
            start = run.text.find(text, start)
            if start < 0:
                raise RefusalError("the chat template changes the text within its {% generation %} marks afterwards.")
            # An end token may be marked while the loop is at the next message.
            while owner > 0 and messages[owner]["role"] != "assistant":
                owner -= 1
            spans.append((owner, start, start + len(text)))
        return spans

    def by_loops(self, run: Rendering, messages: list[Message], variables: Variables) -> list[Span]:
        turns = (piece for piece in run.pieces if piece[0] >= 0 and messages[piece[0]]["role"] == "assistant")
        return [self.trimmed(run.text, turn, variables) for turn in turns]

    def by_prefixes(self, run: Rendering, messages: list[Message], variables: Variables) -> list[Span]:
        """For a template that copies or gathers its messages. It holds if later turns leave earlier ones alone."""
        spans = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self.render(messages[:number], variables).text if number > 0 else ""
            start = shared_start(before, run.text)
            end = shared_start(self.render(messages[: number + 1], variables).text, run.text)
            spans.append(self.trimmed(run.text, (number, start, max(start, end)), variables))
        return spans

    def lost_parts(
        self, missing: list[tuple[int, str]], messages: list[Message], has_options: bool
    ) -> list[tuple[str, str]]:
        """A template that knows of reasoning drops it on purpose in earlier turns, or where a row's options say so."""
        knows_reasoning = not self.mentions.isdisjoint(REASONING_FIELDS)
        last_answer = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
        lost = set()
        for number, kind in missing:
            if kind != "reasoning":
                lost.add((f"the text of {kind}" if kind.endswith(" turns") else kind, kind.removesuffix(" turns")))
            elif not knows_reasoning or (number == last_answer and not has_options):
                lost.add((kind, kind))
        return sorted(lost)

    def check(self, messages: list[Message], variables: Variables) -> Verdict:
        """Finds a way to the turns that holds for conversations of this shape, and what the template leaves out."""
        words = {}  # their message's number, and what to call them
        doubles = []
        for number, message in enumerate(messages):
            double = dict(message)
            for name in ("content", "tool_calls", *REASONING_FIELDS):
                if message.get(name):
                    kind = "reasoning" if name in REASONING_FIELDS else name
                    double[name] = stand_in(message[name], word(number, kind))
                    words[word(number, kind)] = number, f"{message['role']} turns" if name == "content" else kind
            doubles.append(double)
        others = dict(variables)
        for name in ("tools", "documents"):
            if variables.get(name):
                others[name] = stand_in(variables[name], word(0, name))
                if others[name] != variables[name]:  # otherwise it has no name or text to know it by
                    words[word(0, name)] = -1, name
        run = self.render(doubles, others)
        places = [(found[0], found.start()) for found in re.finditer(r"Qz\w+?zQ", run.text) if found[0] in words]
        written = {text for text, _ in places}
        missing = [found for text, found in words.items() if text not in written]
        if {"user turns", "assistant turns"} <= {kind for _, kind in missing} - {words[text][1] for text in written}:
            raise RefusalError(
                "the chat template leaves out the text of every turn. It may need content as a list of parts, such "
                'as [{"type": "text", "text": "..."}].'
            )
        fields = {name for message in messages for name in message} | set(variables)
        ignored = sorted(fields - self.mentions - {"content", "tool_calls", "tools", "documents", *REASONING_FIELDS})
        left_out = self.lost_parts(missing, messages, has_options=bool(set(variables) - {"tools", "documents"}))
        if self.has_marks:
            return Verdict(self.by_marks, ignored, left_out)

        def holds(spans: list[Span]) -> bool:
            spans = sorted((span for span in spans if span[1] < span[2]), key=lambda span: span[1])
            starts = [start for _, start, _ in spans]

            def is_placed(number: int, kind: str, place: int) -> bool:
                # Spans that overlap at a word would include two neighbours.
                last = bisect.bisect_right(starts, place)
                within = [owner for owner, _, end in spans[max(0, last - 2) : last] if place < end]
                # The name of a call may be repeated with its result.
                is_own = number >= 0 and messages[number]["role"] == "assistant"
                return within == [number] or (not within and kind == "tool_calls") if is_own else not within

            return all(is_placed(*words[text], place) for text, place in places)

        for way in (self.by_loops, self.by_prefixes):
            if holds(way(run, doubles, others)):
                return Verdict(way, ignored, left_out)
        raise RefusalError(
            "the assistant's turns cannot be told from the rest of what the chat template writes. Put "
            "{% generation %} and {% endgeneration %} around them in a copy, and name that in data.chat_template."
        )

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        messages = [self.prepare(message) for message in request["messages"]]
        variables, targets = request["variables"], request["targets"]
        run = self.render(messages, variables, request["prompt"])
        if request["prompt"]:
            return {"text": run.text, "spans": [], "marked": False, "ignored": []}

        shape = (
            tuple(
                (message["role"], *((name, type(value), not value) for name, value in message.items()))
                for message in messages
            ),
            tuple((name, not value) for name, value in variables.items()),
        )
        if shape not in self.checked:
            if len(self.checked) >= 1000:
                self.checked.clear()
            self.checked[shape] = self.check(messages, variables)
        verdict = self.checked[shape]
        refuse_lost_parts(verdict.left_out, request)

        spans = verdict.way(run, messages, variables)
        if any(number < 0 for number, _, _ in spans):
            if any(message["role"] == "assistant" and not targets[at] for at, message in enumerate(messages)):
                raise RefusalError(
                    "has a turn that is no target, but the chat template's marks do not say whose they are."
                )
        else:
            spans = [span for span in spans if targets[span[0]]]
        return {
            "text": run.text,
            "spans": list(byte_offsets(run.text, spans)),
            "marked": self.has_marks,
            "ignored": verdict.ignored,
        }


def refuse_lost_parts(left_out: list[tuple[str, str]], request: dict[str, Any]) -> None:
    lost = [(what, name) for what, name in left_out if name == "reasoning" or name not in request["passed_over"]]
    if not lost:
        return
    names = [name for _, name in lost if name != "reasoning"]
    if len(names) < len(lost):
        names += [name for name in REASONING_FIELDS if any(name in message for message in request["messages"])]
    remedy = "The built-in chatml and llama3 write tools and calls. " if {"tools", "tool_calls"} & set(names) else ""
    raise RefusalError(
        f"the chat template leaves out {' and '.join(what for what, _ in lost)}, so the model would never see that.\n"
        f"Set data.chat_template to one that writes it. {remedy}"
        f"To train without it, set data.ignore_fields to {json.dumps(request['passed_over'] + names)}."
    )


def byte_offsets(text: str, spans: list[Span]) -> Iterator[int]:
    """Each span's start and end in UTF-8, in rising order."""
    done = count = 0
    for _, *places in sorted(spans, key=lambda span: span[1]):
        for place in places:
            count += len(text[done:place].encode())
            done = max(done, place)
            yield count


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY if limit < 0 else min(limit, MOST_MEMORY), limit))
    setup = json.loads(sys.stdin.buffer.readline())
    templates: dict[str, Template] = {}
    print("{}", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)  # which ends the process
        try:
            request = json.loads(line)
            name = "tool_use" if "tools" in request["variables"] and "tool_use" in setup["sources"] else "default"
            if name not in templates:
                templates[name] = Template(setup["sources"][name], setup["variables"], setup["today"])
            reply = json.dumps(templates[name].answer(request), ensure_ascii=False).encode()
        except RefusalError as error:
            reply = json.dumps({"error": str(error)}).encode()
        except jinja2.TemplateSyntaxError as error:
            reply = json.dumps({"error": f"the chat template is not valid in line {error.lineno}: {error}"}).encode()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:400]
            reply = json.dumps({"error": f"the chat template does not take this conversation ({reason})."}).encode()
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
