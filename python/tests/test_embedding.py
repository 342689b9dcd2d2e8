"""pinion.nn.Embedding beside torch.nn.Embedding(sparse=True), under what modules, optimisers, autocast and scalers do."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pinion
import pinion.nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
TABLE, EVERY, IDS = pinion.Table("t", 4, "normal", 0.5, seed=3), torch.arange(6), torch.tensor([[1, 2], [2, 5]])


class Run:
    """A model with one of the two embeddings. `optimizer` has all its parameters, and `dense` only those of its last layer."""

    def __init__(self, worker, ours):
        self.worker, self.ours = worker, ours
        if ours:
            self.items = pinion.nn.Embedding(worker, TABLE, pinion.SGD(0.5))
        else:
            self.items = nn.Embedding.from_pretrained(worker.pull_rows(TABLE, EVERY), freeze=False, sparse=True)
        torch.manual_seed(0)
        self.model = nn.Sequential(self.items, nn.Linear(4, 1))
        self.optimizer, self.dense = (torch.optim.SGD(module.parameters(), 0.5) for module in (self.model, self.model[1]))
        self.own = self.items if ours else torch.optim.SGD(self.items.parameters(), 0.5)

    def loss(self, scale=1):
        return self.model(IDS).square().sum() * scale

    def backward(self, scale=1):
        self.loss(scale).backward()

    def step(self):
        self.optimizer.step()
        self.step_ours()

    def step_ours(self):
        if self.ours:
            self.items.step()

    def densify(self):
        if not self.ours:  # PyTorch clips no sparse gradient.
            self.items.weight.grad = self.items.weight.grad.to_dense()

    def clip(self, most):
        self.densify()
        return nn.utils.clip_grad_norm_(self.model.parameters(), most)

    def weights(self):
        rows = self.worker.pull_rows(TABLE, EVERY) if self.ours else self.items.weight
        return rows.to(self.model[1].weight.dtype).float(), self.model[1].weight.float()


def unscale_and_clip(r):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(r.loss()).backward()
    scaler.unscale_(r.optimizer)
    norm = r.clip(0.1)
    scaler.step(r.optimizer)
    r.step_ours()
    return norm


def set_requires_grad(r, flag):
    for parameter in r.items.parameters():
        parameter.requires_grad = flag


def autocast(r):
    with torch.autocast("cpu"):
        loss, dtype = r.loss(), r.items(IDS).dtype
    loss.backward()
    r.step()
    return str(dtype)


def scale_gradients(r):
    for parameter in r.model.parameters():
        parameter.grad /= 3


def step_by_hand(r):
    r.backward()
    with torch.no_grad():
        for parameter in r.model.parameters():
            parameter -= 0.5 * parameter.grad
            parameter.grad = None
    r.step_ours()


def assign_gradients(r):
    parameters = list(r.model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(r.loss(), parameters), strict=True):
        parameter.grad = gradient / 2
    r.step()


def checkpoint_a_lookup(r):
    inside = checkpoint(lambda x: x * r.model(IDS).sum(), torch.ones(1, requires_grad=True), use_reentrant=True)
    (inside + r.model(IDS - 1).sum()).backward()
    r.step()


PROGRAMS = {
    "step": lambda r: (r.backward(), r.step()),
    "accumulation": lambda r: (r.backward(), r.backward(3), r.step()),
    "zero_grad": lambda r: (r.backward(100), r.model.zero_grad(), r.backward(), r.step()),
    "zero_grad in place": lambda r: (r.backward(100), r.model.zero_grad(False), r.backward(), r.step()),
    "zero_grad and no gradient": lambda r: (r.backward(), r.model.zero_grad(), r.step()),
    "zero_grad of its own": lambda r: (r.backward(100), r.items.zero_grad(), r.backward(), r.step()),
    "zero_grad of an optimiser": lambda r: (r.backward(100), r.optimizer.zero_grad(), r.backward(), r.step()),
    "zero_grad of another optimiser": lambda r: (r.backward(3), r.dense.zero_grad(), r.backward(), r.step()),
    "zero_grad between the two steps": lambda r: (r.backward(), r.optimizer.step(), r.optimizer.zero_grad(), r.step_ours()),
    "zero_grad after a NaN": lambda r: (r.backward(math.nan), r.model.zero_grad(), r.backward(), r.step()),
    "requires_grad_": lambda r: (r.items.requires_grad_(False), r.backward(), r.step(), r.items(IDS).requires_grad)[-1],
    "requires_grad_ of the parent": lambda r: (r.model.requires_grad_(False), r.model.requires_grad_(), r.backward(), r.step())[-1],
    "requires_grad of its parameters": lambda r: (set_requires_grad(r, False), r.backward(), r.step()),
    "eval": lambda r: (r.model.eval(), r.backward(), r.step(), r.items.training)[-1],
    "no_grad": lambda r: torch.no_grad()(r.model)(IDS).requires_grad,
    "inference_mode": lambda r: torch.inference_mode()(r.model)(IDS),
    "autograd.grad": lambda r: (torch.autograd.grad(r.loss(9), list(r.model.parameters()))[-1], r.backward(), r.step()),
    "backward with inputs": lambda r: (r.loss().backward(inputs=list(r.model.parameters())), r.step()),
    "backward with other inputs": lambda r: (r.loss().backward(inputs=list(r.model[1].parameters())), r.step()),
    "backward twice": lambda r: ((loss := r.loss()).backward(retain_graph=True), loss.backward(), r.step()),
    "a closure": lambda r: (r.optimizer.step(r.backward), r.step_ours()),
    "clipping": lambda r: (r.backward(), r.clip(0.1), r.step()),
    "scaling": lambda r: (r.backward(), scale_gradients(r), r.backward(), r.step()),
    "unscaling and clipping": unscale_and_clip,
    "autocast": autocast,
    "double": lambda r: (r.model.double(), r.backward(), r.step(), r.items(IDS))[-1],
    "half": lambda r: r.model.half()(IDS),
    "bfloat16": lambda r: r.model.bfloat16()(IDS),
    "float": lambda r: r.model.double().float()(IDS),
    "to": lambda r: (r.backward(), r.model.to("cpu", torch.float64), r.step(), r.model(IDS))[-1],
    "type": lambda r: r.model.type(torch.float64)(IDS),
    "cpu": lambda r: (r.backward(), r.model.cpu(), r.step())[-1],
    "share_memory": lambda r: (r.model.share_memory(), r.backward(), r.step())[-1],
    "apply": lambda r: (r.model.apply(lambda module: module.zero_grad()), r.backward(), r.step())[-1],
    "load_state_dict": lambda r: (r.model.load_state_dict(r.model.state_dict()), r.backward(), r.step())[-1],
    "load_state_dict by assignment": lambda r: (
        r.items.load_state_dict(r.items.state_dict(keep_vars=True), assign=True),
        r.backward(),
        r.step(),
    )[-1],
    "forward hooks": lambda r: (r.items.register_forward_hook(lambda *given: given[2] * 2), r.backward(), r.step())[-1],
    "forward pre-hooks": lambda r: (r.items.register_forward_pre_hook(lambda _, ids: ids[0] - 1), r.backward(), r.step())[-1],
    "backward hooks": lambda r: (r.items.register_full_backward_pre_hook(lambda _, given: (given[0] * 2,)), r.backward(), r.step())[-1],
    "compile": lambda r: (r.model.compile(backend="eager"), r.backward(), r.step()),
    "clipping by value": lambda r: (r.backward(), r.densify(), nn.utils.clip_grad_value_(r.model.parameters(), 0.1), r.step()),
    "clipping after its step": lambda r: (
        r.backward(),
        r.step(),
        r.optimizer.zero_grad(False) if not r.ours else r.dense.zero_grad(False),
        r.clip(1),
    ),
    "a closure, and zero_grad between the steps": lambda r: (r.optimizer.step(r.backward), r.optimizer.zero_grad(), r.step_ours()),
    "a step by hand": step_by_hand,
    "assigned gradients": assign_gradients,
    "parameters' hooks": lambda r: ([p.register_hook(lambda g: g / 2) for p in r.model.parameters()][:0], r.backward(), r.step()),
    "a checkpoint, and a lookup outside it": checkpoint_a_lookup,
    "deepcopy": lambda r: (r.backward(), copy.deepcopy(r.model)(IDS), r.step()),
    "odd ids": lambda r: [r.items(ids) for ids in (torch.tensor(3), IDS.T, IDS.int(), IDS[:0])],
    "no ids": lambda r: (r.items(IDS[:0]).sum().backward(), r.step()),
}


def require_alike(worker, program):
    results = []
    for run in (Run(worker, False), Run(worker, True)):
        results.append([program(run), run.weights()])
    if isinstance(results[0][0], str):
        assert results[0].pop(0) == results[1].pop(0)
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Dynamo", "ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_it_does_what_pytorchs_does(worker, program):
    require_alike(worker, program)


def scaler_steps_all(r, scaler):
    scaler.step(r.optimizer)
    r.step_ours()


def scaler_steps_each(r, scaler):
    scaler.step(r.dense)
    scaler.step(r.own)


def scaler_steps_it_after_a_division(r, scaler):
    scale_gradients(r)
    scaler_steps_each(r, scaler)


def scaler_steps_it_twice(r, scaler):
    scaler.unscale_(r.optimizer)
    if r.ours:
        scaler.step(r.items)
    scaler.step(r.optimizer)


def scaler_never_hears_of_it(r, scaler):
    scaler.step(r.dense if r.ours else r.optimizer)
    r.step_ours()


def scaler_steps_a_fused_optimiser(r, scaler):
    scaler.step(torch.optim.SGD(r.model.parameters(), 0.5, fused=True) if r.ours else r.optimizer)
    r.step_ours()


@pytest.mark.parametrize(
    "step",
    [
        scaler_steps_all,
        scaler_steps_each,
        scaler_steps_it_after_a_division,
        scaler_steps_it_twice,
        scaler_never_hears_of_it,
        scaler_steps_a_fused_optimiser,
    ],
)
def test_a_scaler_unscales_it_and_skips_an_overflow(worker, step):
    def program(r):
        scaler = torch.amp.GradScaler("cpu")
        for scale in (0.1, 1e38, 0.1):
            r.model.zero_grad()
            scaler.scale(r.loss(scale)).backward()
            step(r, scaler)
            scaler.update()
        return scaler.get_scale()

    require_alike(worker, program)


@pytest.mark.parametrize("after_update", [False, True])
def test_an_overflow_in_another_layer_skips_its_step_too(worker, after_update):
    r, scaler = Run(worker, True), torch.amp.GradScaler("cpu")
    scaler.scale(r.loss()).backward()
    r.model[1].bias.grad.fill_(math.inf)
    scaler.step(r.optimizer)
    if after_update:
        scaler.update()
    r.items.step()
    assert worker.tables() == {}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_reaches_no_row(worker, bad):
    r = Run(worker, True)
    r.backward(bad)
    with pytest.warns(RuntimeWarning, match="not finite"):
        r.items.step()
    assert worker.tables() == {}
    r.backward()
    r.items.step()
    assert worker.tables() == {TABLE: 3}


@pytest.mark.parametrize("mean", [True, False])
def test_workers_that_reduce_every_gradient_each_take_their_own_step(start, mean):
    workers = start(workers=2).workers
    modules = [pinion.nn.Embedding(worker, pinion.Table("t", 1), pinion.SGD(1)) for worker in workers]
    for rank, module in enumerate(modules):
        (module(torch.tensor([rank])).sum() * 2).backward()
    for handle in [module.client.start_push_pull({"proxy": module.proxy.grad}, mean=mean) for module in modules]:
        handle.wait()
    for module in modules:
        module.step()
    assert workers[0].pull_rows(modules[0].table, [0, 1]).tolist() == [[-2], [-2]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_done_is_refused(worker):
    r = Run(worker, True)
    assert list(r.model.state_dict()) == ["1.weight", "1.bias"]
    with pytest.raises(RuntimeError, match="Unexpected key"):
        r.model.load_state_dict(Run(worker, False).model.state_dict())
    with pytest.raises(pinion.InvalidError, match="cannot be pickled"):
        torch.save(r.model, io.BytesIO())
    with pytest.raises(pinion.InvalidError, match="cannot be traced"):
        torch.jit.trace(r.model, IDS)
    with pytest.raises(pinion.InvalidError, match="the ids are float32"):
        r.model(IDS.float())
    r.backward()
    r.items.proxy.grad[0] += 1
    with pytest.raises(pinion.InvalidError, match="other than by scaling"):
        r.items.step()
    assert worker.tables() == {}


def test_a_loop_that_always_drops_the_gradient_first_is_told_so(worker):
    r = Run(worker, True)

    def steps():
        for _ in range(3):
            r.backward()
            r.model.zero_grad()
            r.items.step()

    with pytest.warns(RuntimeWarning, match="is not being trained"):
        steps()


def test_it_can_be_made_on_the_meta_device(worker):
    with torch.device("meta"):
        items = pinion.nn.Embedding(worker, pinion.Table("t", 1), pinion.SGD(1))
    items.to_empty(device="cpu")(torch.tensor([7])).sum().backward()
    items.step()
    assert worker.pull_rows(items.table, [7]).tolist() == [[-1]]


def test_without_an_optimiser_it_only_reads(worker):
    items = pinion.nn.Embedding(worker, TABLE)
    assert not items(IDS).requires_grad
    items.optimizer = pinion.SGD(1)
    items(IDS).sum().backward()
    items.step()
    assert worker.tables() == {TABLE: 3}
