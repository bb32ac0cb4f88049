"""--compile. Graphs are traced as always but mostly run as they are, since generating code takes a minute a shape."""

import functools
import random
import time

import pytest
import torch
from helpers import assert_same_weights, log_of, run, set_up, step_of
from stand_ins import flash_on_the_cpu
from torch._dynamo.backends.common import aot_autograd

import data
import train
from extras.objectives import SYSTEMS
from extras.pretraining import compiling, shapes
from extras.pretraining.settings import Settings
from extras.pretraining.steps import Loss
from model import Packing
from support import feed, runtime
from support.runtime import Runtime
from train import MicroBatch, Scored

SMALL = "--size L1-H16-A2 --seq-len 32 --batch-size 8 --lr 1e-3 --log-every 1 --precision fp32 --device cpu"
CPU = Runtime("cpu", "fp32")


@pytest.fixture
def backend(monkeypatch):
    """Compile with the given functions of a graph. Returns the list of forward graphs."""
    real_compile = torch.compile

    def use(forward=lambda graph: graph, backward=lambda graph: graph, most_shapes=1):
        graphs = []

        def boxed(change, graph, inputs):
            if change is forward:
                graphs.append(graph)
            changed = change(graph)
            call = lambda arguments: changed(*arguments)  # noqa: E731
            call._boxed_call = True
            return call

        ours = aot_autograd(
            fw_compiler=functools.partial(boxed, forward), bw_compiler=functools.partial(boxed, backward)
        )
        monkeypatch.setattr(torch, "compile", lambda f, mode, **options: real_compile(f, backend=ours, **options))
        monkeypatch.setattr(compiling, "MOST_SHAPES", most_shapes)
        return graphs

    yield use
    torch.compiler.reset()


def session_of(corpus, objective, **settings):
    settings = {"size": "L1-H16-A2", "batch_size": 8, "seq_len": 32, "dropout": 0.0, "compile": True} | settings
    return set_up(Settings(objective, **settings), corpus)


@pytest.mark.parametrize("name", ["mlm", "shuffle", "token_type", "mlm+shuffle_random+repeated", *SYSTEMS])
@pytest.mark.parametrize("arch", ["bert", "modern", "convbert"])
def test_filler_changes_neither_loss_nor_gradient(corpus, checkpoints, name, arch):
    session = session_of(corpus, name, arch=arch, teacher=str(checkpoints["mlm"]) if name == "distill" else None)
    steps = [step_of(session, CPU, step) for step in range(10)]
    parts = [step.micro_batches[0] for step in steps]
    chosen = compiling.choose_shapes(parts)
    static = [compiling.as_static(part, chosen) for part in parts]
    assert all(isinstance(part, compiling.Static) and shapes.shape_of(part.micro) in chosen for part in static)
    loss_of = Loss(session.network, session.system)
    rounded = shapes.rounded(parts[0])
    shape = shapes.shape_of(rounded)
    assert shape.holds(shapes.shape_of(parts[0]))
    assert not any(count % 64 for count in [*shape.tokens.values(), *shape.scored.values()])
    expected = compiling.loss_and_gradient(loss_of, parts[0], steps[0].n_scored, CPU)
    for micro in (static[0].micro, rounded):
        found = compiling.loss_and_gradient(loss_of, micro, steps[0].n_scored, CPU)
        assert all(runtime.is_close(ours, plain, 1e-5) for ours, plain in zip(found, expected, strict=True))


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    """Python's language reference."""
    return data.sample(tmp_path_factory.mktemp("prose")).folder


def test_200_steps_on_real_rows_compile_at_most_four_graphs_and_none_on_the_clock(prose, backend, monkeypatch):
    lost, real_clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + sum(lost))
    graphs = backend(forward=lambda graph: lost.append(10_000) or graph, most_shapes=compiling.MOST_SHAPES)
    seen, real_step = [], train.train_step
    monkeypatch.setattr(train, "train_step", lambda *args: seen.extend(args[2].micro_batches) or real_step(*args))

    run(
        train.main, SMALL, "--objective mlm --compile --seq-len 64 --steps 200 --eval-every 200 --out run --data", prose
    )
    static = [shapes.shape_of(part.micro) for part in seen if isinstance(part, compiling.Static)]
    assert len(seen) == 200 and len(static) >= 190 and len(set(map(str, static))) == len(graphs) - 1 <= 3
    assert log_of("run")[-1]["seconds"] < 10_000
    assert sum(shape.tokens["packing"] for shape in static) < 1.2 * log_of("run")[-1]["tokens"]


@pytest.mark.parametrize(
    "case",
    [
        "shuffle_random --recipe fast --micro-batch-size 3",
        "mlm_nsp --arch convbert",
        "electra",
        "bart",
        "distill",
        "mlm+repeated --loss-weights 1 3 --size L2-H16-A2 --short-steps 2",
    ],
)
def test_a_compiled_run_has_the_plain_ones_losses(corpus, checkpoints, backend, capsys, case):
    graphs, teacher = backend(), ["--teacher", checkpoints["mlm"]] if case == "distill" else []
    flags = (SMALL, f"--objective {case} --dropout 0 --steps 6 --data", corpus, *teacher)
    run(train.main, *flags, "--out plain")
    run(train.main, *flags, "--out compiled --compile")
    assert "compiled and checked" in capsys.readouterr().err and len(graphs) == 1
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in log_of("plain")]
        assert [line[key] for line in log_of("compiled")] == pytest.approx(expected, rel=1e-4)


def test_flash_attention_is_traced_and_covers_the_filler(corpus, backend, monkeypatch, capsys):
    graphs = backend()
    monkeypatch.setattr(runtime, "has_flash", lambda device: True)
    with flash_on_the_cpu():
        run(train.main, SMALL, "--compile --precision bf16 --dropout 0 --steps 5 --out run --data", corpus)
    assert "compiled and checked" in capsys.readouterr().err and "_flash_attention_forward" in graphs[0].code
    assert log_of("run")[-1]["skipped_steps"] == 0


def test_a_compiled_run_resumes_bit_for_bit_and_a_finished_one_compiles_nothing(corpus, backend):
    graphs, flags = backend(), (SMALL, "--compile --dropout 0 --steps 4 --data", corpus)
    run(train.main, *flags, "--out whole")
    for extra in ("--exit-after 0.001s", "", ""):
        run(train.main, *flags, "--out parts", extra)
    assert_same_weights("whole/day5.pt", "parts/day5.pt")
    assert len(graphs) == 3


def no_compiler(graph):
    raise RuntimeError("no working C++ compiler")


def doubled(graph):
    return lambda *inputs: [None if x is None else 2 * x for x in graph(*inputs)]


@pytest.mark.parametrize(("fault", "message"), [(no_compiler, "C++ compiler"), (doubled, "gradient differs")])
def test_a_compiled_step_that_fails_gives_way_aloud(corpus, backend, capsys, fault, message):
    backend(backward=fault)
    run(train.main, SMALL, "--steps 3 --out plain --data", corpus)
    run(train.main, SMALL, "--steps 3 --out compiled --compile --data", corpus)
    assert message in capsys.readouterr().err
    assert_same_weights("plain/day5.pt", "compiled/day5.pt")


def without_gelus_gradient(graph):
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu_backward.default):
        node.target, node.args = torch.ops.aten.neg.default, node.args[:1]
    graph.recompile()
    return graph


def test_a_fault_below_the_fast_recipes_zero_matrices_shows(corpus, backend, capsys):
    backend(backward=without_gelus_gradient)
    run(train.main, SMALL, "--recipe fast --steps 3 --out plain --data", corpus)
    run(train.main, SMALL, "--recipe fast --steps 3 --out compiled --compile --data", corpus)
    assert "gradient differs" in capsys.readouterr().err
    assert_same_weights("plain/day5.pt", "compiled/day5.pt")


def test_gradients_accumulate_although_a_replay_reuses_its_memory(corpus, backend):
    def replayed(graph):
        """As a CUDA graph does, it returns new tensors on the same memory each time."""
        memory = []

        def call(*inputs):
            outputs = graph(*inputs)
            memory[:] = memory or [None if x is None else x.contiguous().clone() for x in outputs]
            return [None if x is None else kept.copy_(x).detach() for kept, x in zip(memory, outputs, strict=True)]

        return call

    backend(backward=replayed)
    session = session_of(corpus, "shuffle", micro_batch_size=3)
    plain, parts = Loss(session.network, session.system), step_of(session, CPU, 0).micro_batches
    chosen = compiling.choose_shapes(parts)

    def gradient(loss_of):
        plain.zero_grad()
        for part in parts:
            loss_of(feed.deliver(part if loss_of is plain else compiling.as_static(part, chosen), CPU)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])

    expected, compiled = gradient(plain), compiling.Compiled(plain, graphs=True)
    assert runtime.is_close(gradient(compiled), expected, 1e-5) and runtime.is_close(gradient(compiled), expected, 1e-5)
    compiled.graphs = False
    assert not runtime.is_close(gradient(compiled), expected, 0.01)


def test_shapes_hold_their_sample_however_odd_its_rows():
    rng = random.Random(0)
    for number in range(30):
        width, rate, sample = rng.choice([2, 3, 8, 100]), rng.choice([0, 0.2, 1]), []
        for _ in range(rng.randint(1, 20)):
            lengths = torch.tensor([rng.randint(1, width) for _ in range(rng.randint(1, 1 + number))])
            mask = torch.arange(lengths.max()) < lengths[:, None]
            labels = torch.where(mask & (torch.rand(mask.shape) < rate), 1, -100)
            sample.append(MicroBatch(mask.long(), Packing.of(mask), Scored.of(labels, mask)))
        chosen = compiling.choose_shapes(sample)
        assert len(chosen) <= compiling.MOST_SHAPES
        for inputs in sample:
            shape = next(shape for shape in chosen if shape.holds(shapes.shape_of(inputs)))
            filled = shapes.filled(inputs, shape)
            assert shapes.shape_of(filled) == shape and filled.packing.starts.diff().min() >= 1
            assert (
                filled.packing.starts[-1] == len(filled.packing.real) and filled.ids.shape == filled.packing.mask.shape
            )
