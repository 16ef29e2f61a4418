"""Live modules: torch's own derivatives, from data in each form, with the module left as it was."""

import copy

import numpy as np
import pytest

import hesscli
from tests.networks import relative_error

torch = pytest.importorskip("torch")
nn, functional, utilities = torch.nn, torch.nn.functional, torch.utils.data

torch.manual_seed(0)
X, LABELS = torch.randn(12, 4), torch.randint(3, (12,))


class Wrapped(nn.Module):
    """Two dense layers, with a function between them and another after."""

    def __init__(self, between=torch.tanh, after=lambda y: y, units=3):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.between, self.after = nn.Linear(4, 5), nn.Linear(5, units), between, after

    def forward(self, x):
        return self.after(self.last(self.between(self.first(x))))


def assert_matches(problem, module, loss_of, inputs=(X,)):
    """Hold the loss, the gradient and the whole Hessian to autograd's in float64."""
    module = copy.deepcopy(module).double().eval()
    inputs = tuple(x.double() if x.is_floating_point() else x for x in inputs)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}

    def loss_at(flat):
        parts = zip(trained.items(), flat.split([p.numel() for p in trained.values()]), strict=True)
        return loss_of(torch.func.functional_call(module, {n: x.view_as(p) for (n, p), x in parts}, inputs))

    flat, result = nn.utils.parameters_to_vector(trained.values()).detach(), hesscli.exact(problem)
    assert [tensor.label for tensor in result.layout.tensors] == list(trained)
    assert result.setting.loss == pytest.approx(loss_at(flat).item(), rel=1e-12)
    assert relative_error(result.gradient, torch.autograd.functional.jacobian(loss_at, flat).numpy()) < 1e-12
    # The second derivative of torch's BCELoss adds 1e-12 to its denominators.
    assert relative_error(result.hessian, torch.autograd.functional.hessian(loss_at, flat).numpy()) < 1e-10


def cross_entropy(y):
    return functional.cross_entropy(y, LABELS)


def test_the_module_is_left_as_it_was():
    layers = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Tanh(), nn.Linear(5, 3)
    module = nn.Sequential(*layers)
    module[0].bias.requires_grad_(False)
    module(X).sum().backward()
    module[3].eval()
    module[4].bias.grad = None

    def state():
        tensors = [
            *module.state_dict().values(),
            *(p.grad for p in module.parameters()),
            torch.get_rng_state(),
        ]
        flags = [(id(p), p.requires_grad, p.dtype) for p in module.parameters()]
        return (
            flags,
            [(m.training, set(vars(m))) for m in module.modules()],
            [x if x is None else x.tolist() for x in tensors],
        )

    before = state()
    loader = utilities.DataLoader(utilities.TensorDataset(X, LABELS), batch_size=5, shuffle=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        problem = hesscli.from_torch(
            torch.compile(nn.DataParallel(module)), loader, loss=nn.CrossEntropyLoss()
        )
    assert state() == before
    assert_matches(problem, module, cross_entropy)
    assert "of the live model's own, which computes in float32" in problem.notes[-1]


@pytest.mark.parametrize(
    ("example", "data"),
    [
        (X[:1], (X, LABELS)),
        (None, (X.double().numpy(), LABELS.tolist())),
        (None, [X, LABELS]),
        (None, utilities.TensorDataset(X, LABELS)),
        (None, list(zip(X.split(5), LABELS.split(5), strict=True))),
        (
            None,
            utilities.DataLoader(
                [{"image": x, "label": y, "file": "a"} for x, y in zip(X, LABELS, strict=True)], 5
            ),
        ),
        ({"x": X}, {"x": X, "y": LABELS}),
    ],
)
def test_every_form_of_data_gives_the_same_rows(example, data):
    problem = hesscli.from_torch(Wrapped(), example, data=data, loss="cross_entropy")
    np.testing.assert_array_equal(problem.data.inputs[0], X)
    np.testing.assert_array_equal(problem.data.targets[0], LABELS)


def test_a_dict_that_is_one_argument_and_bytes_that_are_scaled():
    class OfBatch(Wrapped):
        def forward(self, batch):
            return super().forward(batch["left"] - 2 * batch["right"])

    left, right = torch.randint(256, (2, 12, 4), dtype=torch.uint8)
    data = [({"right": right, "left": left}, LABELS)]
    problem = hesscli.from_torch(OfBatch(), data=data, loss="cross_entropy", scale="1/256")
    expected = cross_entropy(OfBatch()({"left": left / 256, "right": right / 256})).item()
    assert hesscli.info(problem).setting.loss == pytest.approx(expected, rel=1e-6)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 3), nn.Linear(3, 7)
        self.head.weight = self.table.weight

    def forward(self, input_ids, attention_mask, labels=None):
        return {"logits": self.head((self.table(input_ids) * attention_mask[..., None]).cumsum(1).tanh())}


def test_keywords_and_a_language_models_classes(tmp_path):
    module, tokens, mask, labels = (
        Masked(),
        torch.randint(7, (6, 4)),
        torch.rand(6, 4) < 0.8,
        torch.randint(7, (6, 4)),
    )
    labels[~mask] = -100
    data = {"attention_mask": mask, "input_ids": tokens, "labels": labels}
    problem = hesscli.from_torch(module, data=data, loss=nn.CrossEntropyLoss())
    hesscli.pack(problem, output=tmp_path / "packed.h5")
    for each in (problem, tmp_path / "packed.h5"):
        assert_matches(
            each,
            module,
            lambda y: functional.cross_entropy(y["logits"].flatten(0, 1), labels.ravel()),
            (tokens, mask),
        )
    with pytest.raises(hesscli.InputError, match="`labels` repeats `input_ids`"):
        hesscli.from_torch(module, data=data | {"labels": tokens}, loss="CrossEntropyLoss")


WEIGHTS, SOFT, REAL = (
    torch.tensor([0.5, 2, 1.25]).double(),
    torch.rand(12, 3).double(),
    torch.randn(12, 3).double(),
)
SHARES, IMAGE_LABELS = SOFT / SOFT.sum(1, keepdim=True), torch.randint(3, (12, 2, 3))


@pytest.mark.parametrize(
    ("criterion", "after", "targets"),
    [
        (nn.CrossEntropyLoss(WEIGHTS, ignore_index=2, label_smoothing=0.2), None, LABELS),
        (nn.CrossEntropyLoss(WEIGHTS, reduction="sum"), lambda y: y.softmax(1), LABELS),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), None, SHARES),
        (nn.CrossEntropyLoss(WEIGHTS), lambda y: y[..., None, None] * REAL[:2], IMAGE_LABELS),
        (nn.NLLLoss(WEIGHTS), lambda y: (y[..., None, None] * REAL[:2]).log_softmax(1), IMAGE_LABELS),
        (nn.NLLLoss(), lambda y: (y[..., None, None] * REAL[:2]).log_softmax(3), IMAGE_LABELS),
        (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0), reduction="sum"), None, SOFT),
        (nn.BCELoss(WEIGHTS), torch.sigmoid, SOFT),
        (nn.BCELoss(), lambda y: y.softmax(1), SOFT),
        (nn.MSELoss(reduction="sum"), None, REAL),
        (nn.L1Loss(), None, REAL),
        (nn.HuberLoss(delta=0.5, reduction="sum"), None, REAL),
        (nn.SmoothL1Loss(beta=0.5), None, REAL),
        (nn.SmoothL1Loss(beta=0), None, REAL),
        (nn.KLDivLoss(reduction="batchmean"), lambda y: y.log_softmax(1), SHARES),
        (nn.PoissonNLLLoss(), None, SOFT),
        (functional.mse_loss, lambda y: y[:, 0], REAL[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_loss_object_means_what_torch_computes(criterion, after, targets, tmp_path):
    module = Wrapped(after=after or (lambda y: y)).double()
    hesscli.pack(hesscli.from_torch(module, data=(X, targets), loss=criterion), output=tmp_path / "packed.h5")
    assert_matches(tmp_path / "packed.h5", module, lambda y: criterion(y, targets))


def scaled_backward(factor):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, g: factor * g)

    return lambda x: Scaled.apply(x.tanh())


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float64", 1 + 1e-7), ("float32", 1.001), ("float16", 1.1), ("bfloat16", 1.5)]
)
def test_a_custom_backward_is_noticed_at_each_precision(dtype, factor):
    hesscli.from_torch(Wrapped(scaled_backward(1)).to(getattr(torch, dtype)), X)
    with pytest.raises(hesscli.UnsupportedError, match=r"gradient for first\.bias .* custom backward"):
        hesscli.from_torch(Wrapped(scaled_backward(factor)).to(getattr(torch, dtype)), X)


@pytest.mark.parametrize("hides", [lambda steps: steps > 0, lambda _: torch.arange(4)[:, None] > 1])
def test_a_query_whose_keys_all_have_the_lowest_bias_sees_them_alike(hides):
    def attended(x):
        steps = x[:, :4, None]
        bias = torch.where(hides(steps), torch.finfo(torch.float32).min, 0).to(x.dtype)
        return x + functional.scaled_dot_product_attention(steps, steps, steps, bias).mean(1)

    module = Wrapped(attended)
    problem = hesscli.from_torch(module, data=(X, LABELS), loss="cross_entropy")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # the fused kernel's gradient is wrong here
        assert_matches(problem, module, cross_entropy)


def test_rounding_is_not_taken_for_a_difference():
    cancelling = Wrapped()
    cancelling.first.bias.data = -1e5 * cancelling.first.weight.data.sum(1)
    assert hesscli.from_torch(cancelling, X + 1e5).notes
    assert hesscli.from_torch(Wrapped(after=lambda y: (y + 25 * torch.eye(3)[0]).softmax(1)), X).notes


class Focal(nn.CrossEntropyLoss): ...


@pytest.mark.parametrize(
    ("module", "example", "options", "words"),
    [
        ("model.pt2", X, {}, "takes a torch.nn.Module, not str"),
        (Wrapped(), None, {}, "needs an example"),
        (Wrapped(), (X, LABELS), {}, "rows with their targets go to `data`"),
        (Wrapped(), X[:, :3], {}, "torch.export fails"),
        (Wrapped(lambda x: x if x.sum() > 0 else -x), X, {}, "not branch on values"),
        (Wrapped(lambda x: x - x.mean(0)), X, {}, "samples"),
        (Wrapped(), None, {"data": (X, LABELS, LABELS)}, "2 tensors after the module's inputs"),
        (Wrapped(), None, {"data": [(X, LABELS), (X[:, :3], LABELS)]}, "pad them all to one size"),
        (Wrapped(), X, {"loss": Focal()}, "the loss 'Focal' is not read"),
        (Wrapped(), X, {"loss": nn.MSELoss(reduction="none")}, "reduction='none'"),
        (Wrapped(), X, {"loss": nn.KLDivLoss(log_target=True)}, "only with log_target=False"),
        (Wrapped(), X, {"loss": nn.BCELoss(SOFT)}, "only the last axis is read"),
    ],
    ids=range(12),
)
def test_refusals(module, example, options, words):
    with pytest.raises(hesscli.InputError, match=words):
        hesscli.from_torch(module, example, **options)


def test_a_live_optimiser_is_resumed_as_it_would_itself_go_on():
    module = Wrapped()
    groups = [{"params": module.last.parameters(), "lr": 0.01}, {"params": module.first.parameters()}]
    optimizer, losses = torch.optim.AdamW(groups, 0.05), []
    for step in range(6):
        if step == 3:
            problem = hesscli.from_torch(
                module, data=(X, LABELS), loss="CrossEntropyLoss", optimizer=optimizer
            )
        optimizer.zero_grad()
        (loss := cross_entropy(module(X))).backward()
        optimizer.step()
        losses.append(loss.item())
    assert hesscli.stability(problem).simulation.own.losses[:3] == pytest.approx(losses[3:], rel=1e-5)
