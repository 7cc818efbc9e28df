"""Next-token prediction with a model of transformers: how rows reach it, and the trials that show that to be right.

Rows are never packed into one sequence. That is wrong for a third of all model types, and for the others transformers
would build an attention mask over the whole micro-batch. Rows of like length are padded at the end instead.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from shardwise._bridge.call import Call, Outputs, Piece
from shardwise._bridge.stand_ins import StandIns
from shardwise._errors import InputError

NO_TARGET = -100
TRIAL_TOKENS = 11


def group_rows(lengths: list[int], room: int, most_padding: int) -> list[list[int]]:
    """Groups row numbers, the longest first. With its padding, all takes at most `room` tokens, and no step of joining
    adds more than `most_padding`, beyond which a call of its own is cheaper."""
    groups = [[row] for row in sorted(range(len(lengths)), key=lambda row: -lengths[row])]
    spare = room - sum(lengths)
    while len(groups) > 1:
        costs = [(lengths[a[0]] - lengths[b[0]]) * len(b) for a, b in itertools.pairwise(groups)]
        if (cost := min(costs)) > min(spare, most_padding):
            break
        place = costs.index(cost)
        groups[place : place + 2] = [groups[place] + groups[place + 1]]
        spare -= cost
    return groups


def call_model(model: nn.Module, ids: Tensor, **more: Tensor) -> Any:
    return model(input_ids=ids, use_cache=False, return_dict=True, **more)


def output_layer(model: nn.Module) -> Any:
    return model.score if type(model).__name__.endswith("ForSequenceClassification") else model.get_output_embeddings()


@contextlib.contextmanager
def head_replaced(model: nn.Module, replacement: Callable[[Tensor], Tensor]) -> Iterator[None]:
    head = output_layer(model)
    head.forward = replacement
    try:
        yield
    finally:
        del head.forward


class StatesAsLogits:
    """In place of the output layer. It notes its input, and gives logits of one position so that the model can end.
    A classifier picks among all positions."""

    def __init__(self, vocabulary: int, is_classifier: bool = False) -> None:
        self.vocabulary, self.is_classifier = vocabulary, is_classifier
        self.states: Tensor | None = None

    def __call__(self, states: Tensor) -> Tensor:
        self.states = states
        return states.new_zeros(len(states), states.shape[1] if self.is_classifier else 1, self.vocabulary)


@dataclass
class LanguageTask:
    vocabulary: int
    pads: bool = True  # If not, each row goes through the model alone.
    has_aux_loss: bool = False
    head: StatesAsLogits | None = None  # if the built-in head computes the loss

    def trial_batch(self, row_length: int) -> tuple[dict[str, Tensor], list[int]]:
        ids = trial_ids(self.vocabulary, 1, row_length)[0].int()
        return {"input_ids": ids, "targets": ids}, [0, row_length]

    def pieces(self, call: Call, device: torch.device) -> list[Piece]:
        starts = call.row_offsets[:-1]
        lengths = [end - start for start, end in itertools.pairwise(call.row_offsets)]
        ids = call.tensor(call.inputs["input_ids"], torch.int32).long()
        targets = ids if self.head else call.tensor(call.inputs["targets"], torch.int32).long()
        rows = [row for row, length in enumerate(lengths) if length > 0]
        groups = [[row] for row in range(len(rows))]
        if self.pads:
            groups = group_rows([lengths[row] for row in rows], call.most_tokens, call.efficient_rows // 2)
        pieces = []
        for group in ([rows[member] for member in members] for members in groups):
            first, length = (torch.tensor([[values[row]] for row in group]) for values in (starts, lengths))
            positions = torch.arange(lengths[group[0]])
            places = first + torch.minimum(positions, length - 1)  # The padding repeats a row's last token.
            real = (positions < length).flatten().nonzero()[:, 0]
            places, real = places.to(device), real.to(device)
            run = functools.partial(self.run, ids[places], real, places.flatten()[real], targets)
            sample = bisect.bisect_right(call.sample_rows, group[0]) - 1
            row = group[0] - call.sample_rows[sample]
            pieces.append(Piece(hash((call.samples[sample], row)), run))
        return pieces

    def run(self, ids: Tensor, real: Tensor, tokens: Tensor, targets: Tensor, model: nn.Module) -> Outputs:
        """`real` has the places in `ids` that are no padding, and `tokens` their places in the micro-batch."""
        result = call_model(model, ids)
        outputs = Outputs({1: result.aux_loss.float().reshape(())} if self.has_aux_loss else {})
        if self.head and self.head.states is not None:
            outputs.states, outputs.tokens, self.head.states = self.head.states.flatten(0, 1)[real], tokens, None
        else:
            labels = torch.full_like(ids, NO_TARGET).flatten().index_copy_(0, real, targets[tokens])
            outputs.sums[0] = cross_entropy(result.logits.flatten(0, 1).float(), labels, reduction="sum")
        return outputs


def trial_ids(vocabulary: int, rows: int, length: int) -> Tensor:
    """Special tokens lie at the two ends of a vocabulary."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary // 4, vocabulary // 2 + 1, (rows, length), generator=generator)


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def token_outputs(model: nn.Module, ids: Tensor) -> Tensor:
    """Each token's logits, or in a classifier its last hidden state."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return call_model(model, ids).logits
    stand_in = StatesAsLogits(1, is_classifier=True)
    with head_replaced(model, stand_in):
        call_model(model, ids)
    return stand_in.states


def may_pad(model: nn.Module, vocabulary: int, stand_ins: StandIns) -> bool:
    """Whether a row's logits depend neither on the tokens after it nor on other rows. It refuses a model that looks
    ahead, since that would learn to copy its targets."""
    ids, short = trial_ids(vocabulary, 2, TRIAL_TOKENS), TRIAL_TOKENS // 2
    choices: list[set[int]] = []  # for each call: the numbers of candidates in its top-k selections

    def note_choices(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if func is torch.ops.aten.topk.default:
            choices[-1].add(args[0].shape[args[2] if len(args) > 2 else -1])

    def logits_of(rows: Tensor) -> Tensor:
        choices.append(set())
        stand_ins.observe = note_choices
        with stand_ins:
            return token_outputs(model, rows)

    if agree(logits_of(ids)[1:, :short], logits_of(ids[1:, :short]), 1e-4):
        return choices[0] == choices[1]  # Where sparse attention picks among tokens, padding changes how ties fall.
    other_end = torch.cat([ids[1:, :short], ids[:1, short:]], 1)
    one, other = (token_outputs(model, row)[:, :short] for row in (ids[1:], other_end))
    if agree(one, other, 1e-4):
        return False
    advice = " Set model.is_decoder to true." if getattr(model.config, "is_decoder", None) is False else ""
    raise InputError(
        f"in {type(model).__name__}, a token's logits depend on the tokens after it, so it cannot learn to predict"
        f" them.{advice}"
    )


def aux_loss_weight(model: nn.Module, vocabulary: int) -> float | None:
    """The weight of the routers' load-balancing loss, if the model has one. It refuses any other added term."""
    ids = trial_ids(vocabulary, 1, TRIAL_TOKENS)
    result = call_model(model, ids, labels=ids)
    logits, config = result.logits[0].float(), model.config.get_text_config()
    aux_loss = getattr(result, "aux_loss", None)
    weight = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0))
    added = weight * aux_loss if isinstance(aux_loss, Tensor) else 0
    # BART and its kin expect labels that the caller has shifted.
    for expected in (cross_entropy(logits[:-1], ids[0, 1:]), cross_entropy(logits, ids[0])):
        if result.loss is None or agree(result.loss.reshape(()), expected + added, 2e-5):
            return float(weight) if isinstance(aux_loss, Tensor) and weight else None
    raise InputError(
        f"{type(model).__name__} has a loss of its own, beyond the cross-entropy and a router's load-balancing loss."
        " Switch that off in its config, or train it with shardwise.initialize."
    )


def scale_and_cap(model: nn.Module, vocabulary: int) -> tuple[float, float] | None:
    """How the model changes the products of its output layer, if the built-in head can do the same."""
    head, ids = model.get_output_embeddings(), trial_ids(vocabulary, 1, TRIAL_TOKENS)
    if type(head) is not nn.Linear or head.bias is not None or head.out_features < 8:
        return None
    products = torch.linspace(-60, 60, head.out_features)
    products[:2] = torch.tensor([2.0**-10, 2.0**30])
    shapes = []

    def known_products(states: Tensor) -> Tensor:
        shapes.append(states.shape[:-1])
        return products.expand(1, 1, -1).clone()

    with head_replaced(model, known_products):
        try:
            logits = call_model(model, ids).logits
        except RuntimeError:  # The model needs the logits of every position.
            return None
    if shapes != [ids.shape] or logits.shape != (1, 1, len(products)):
        return None
    scale, largest = float(logits[0, 0, 0] / products[0]), float(logits[0, 0, 1])
    cap = largest if largest < scale * 2.0**29 else 0
    expected = cap * torch.tanh(products * scale / cap) if cap else products * scale
    return (scale, cap) if scale > 0 and agree(logits[0, 0, 2:].float(), expected[2:], 1e-6) else None
