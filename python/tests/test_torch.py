"""retape.torch against PyTorch, on PyTorch's own sample inputs (OpInfo). RETAPE_TEST_DEVICE=cuda moves it to a GPU."""

import os
import unittest
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import retape.torch as kernels
import torch
from torch import Tensor
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = os.environ.get("RETAPE_TEST_DEVICE", "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * (DEVICE == "cpu")
# Of the largest element of each result. 16-bit results are rounded once, and their gradients use rounded values.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
attention = kernels.scaled_dot_product_attention


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def widened(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def largest(x: Tensor) -> float:
    return float(x.detach().nan_to_num().abs().max()) if x.numel() else 0


def results(function: Callable[..., Tensor], args: Any, kwargs: Any) -> list[Tensor]:
    """The output, and the gradients for an upstream gradient that every dtype holds exactly."""
    out = function(*args, **kwargs)
    sources = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.requires_grad]
    upstream = (torch.arange(out.numel(), device=DEVICE) * 7 % 5 - 1.5).view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, sources, upstream)]


def samples(name: str, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    for info in op_db:
        if info.name in (name, f"nn.functional.{name}"):
            for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
                for form in (sample, sample.noncontiguous()):
                    yield (form.input, *form.args), form.kwargs


def model(x: Tensor, weight: Tensor, target: Tensor, library: Any) -> Tensor:
    h = library.layer_norm(x, (64,), weight, weight * 0.5)
    q = library.rms_norm(h, (64,), weight).unflatten(-1, (2, 32)).transpose(1, 2)
    h = library.scaled_dot_product_attention(q, q.cos(), q * 2, is_causal=True).transpose(1, 2).flatten(2)
    return library.cross_entropy((h + library.softmax(h, 1)).flatten(0, 1), target.flatten())


def model_inputs(length: int) -> tuple[Tensor, ...]:
    return randn(2, length, 64), randn(64), torch.randint(64, (2, length), device=DEVICE)


class Kernels(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(1)

    def agree(self, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        found = results(ours, args, kwargs)
        expected = results(theirs, *tree_map_only(Tensor, widened, (args, kwargs)))
        for index, (a, b) in enumerate(zip(found, expected, strict=True)):
            atol = TOLERANCE[args[0].dtype] * max(largest(b), 1)
            if ours is attention and index in (1, 2):
                # As in FlashAttention, dq and dk subtract a term that is made from the rounded output and then
                # multiplied by k or q. OpInfo's inputs, up to 9, make that term far larger than the gradients.
                atol += torch.finfo(args[0].dtype).eps / 2 * largest(expected[0]) * largest(args[2 - index])
            torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=atol, equal_nan=True)

    def check_samples(self, name: str, is_unsupported: Callable[..., bool] = lambda *_, **__: False) -> None:
        ours, theirs, compared = getattr(kernels, name), getattr(functional, name), 0
        for dtype in DTYPES:
            for args, kwargs in samples(name, dtype):
                with self.subTest(dtype=dtype, shape=args[0].shape, kwargs=list(kwargs)):
                    if is_unsupported(*args, **kwargs):
                        self.assertRaises(NotImplementedError, ours, *args, **kwargs)
                        continue
                    if kwargs.get("dropout_p"):
                        kwargs = {**kwargs, "dropout_p": 0.0}  # the masks differ; test_dropout covers it
                    if name == "rms_norm" and kwargs.get("eps") is None and dtype != torch.float64:
                        kwargs = {**kwargs, "eps": torch.finfo(torch.float32).eps}  # the default follows the dtype
                    self.agree(ours, theirs, *args, **kwargs)
                    self.assertEqual(ours(*args, **kwargs).dtype, theirs(*args, **kwargs).dtype)
                    compared += 1
        self.assertGreater(compared, 10)

    def test_softmax_samples(self) -> None:
        self.check_samples("softmax", lambda x, *_, dtype=None: dtype == torch.float64 and x.is_cuda)

    def test_layer_norm_samples(self) -> None:
        self.check_samples("layer_norm")

    def test_rms_norm_samples(self) -> None:
        self.check_samples("rms_norm")

    def test_cross_entropy_samples(self) -> None:
        self.check_samples("cross_entropy", lambda _, target, **__: target.is_floating_point())

    def test_attention_samples(self) -> None:
        self.check_samples("scaled_dot_product_attention")

    def test_attention_broadcasts_and_masks(self) -> None:
        agree = partial(self.agree, attention, functional.scaled_dot_product_attention)
        agree(randn(5, 8), randn(7, 8), randn(7, 8), is_causal=True, scale=0.7)
        agree(randn(2, 3, 4, 5, 8), randn(3, 1, 7, 8), randn(1, 7, 8), randn(2, 1, 1, 5, 7))
        agree(randn(2, 6, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8), randn(7), enable_gqa=True)
        agree(randn(2, 1, 5, 8), randn(2, 3, 7, 8), randn(2, 3, 7, 24), (randn(5, 7) > 0).tril(-1))

    def test_options_of_cross_entropy_and_rms_norm(self) -> None:
        target = torch.tensor([[0, 3], [-100, 1]], device=DEVICE)
        self.agree(kernels.cross_entropy, functional.cross_entropy, randn(2, 4, 2), target, label_smoothing=0.2)
        self.agree(kernels.cross_entropy, functional.cross_entropy, randn(4), target[0, 1])
        self.assertTrue(kernels.cross_entropy(randn(1, 4), target[1, :1]).isnan())
        for dtype in DTYPES:
            tiny = randn(3, 8, dtype=dtype) * 1e-3
            torch.testing.assert_close(kernels.rms_norm(tiny, (8,)), functional.rms_norm(tiny, (8,)))

    def test_cross_entropy_keeps_its_gradient_right_over_several_backward_passes(self) -> None:
        x, target = randn(5, 7), torch.tensor([0, 3, -100, 1, 6], device=DEVICE)
        for reduction in ("mean", "sum"):
            (expected,) = torch.autograd.grad(functional.cross_entropy(x, target, reduction=reduction), x)
            for factors in ((1, 3, 1), (3, 1, 2)):
                loss = kernels.cross_entropy(x, target, reduction=reduction)
                found = [torch.autograd.grad(loss * factor, x, retain_graph=True)[0] for factor in factors]
                torch.testing.assert_close(found, [expected * factor for factor in factors])

    def test_dropout(self) -> None:
        q, v = torch.zeros(1, 8, 64, 64, device=DEVICE), torch.eye(64, device=DEVICE, requires_grad=True)
        kept = attention(q, q, v, dropout_p=0.25)
        self.assertAlmostEqual(float((kept == 0).float().mean()), 0.25, delta=0.02)
        self.assertAlmostEqual(float(kept.detach().max()), 1 / 64 / 0.75, places=5)
        torch.testing.assert_close(torch.autograd.grad(kept.sum(), v)[0][:, 0], kept.sum((0, 1, 2)))
        self.assertFalse(torch.equal(kept, attention(q, q, v, dropout_p=0.25)))

    def test_opcheck(self) -> None:
        x, q, operators = randn(6, 16), randn(2, 5, 3, 16).detach().transpose(1, 2).requires_grad_(), torch.ops.retape
        torch.library.opcheck(operators.softmax, (x,))
        torch.library.opcheck(operators.norm, (x, randn(16), randn(16), 1e-5, True))
        torch.library.opcheck(operators.norm, (x, None, None, 1e-5, False))
        for mean in (False, True):
            torch.library.opcheck(operators.cross_entropy, (x, torch.arange(6, device=DEVICE), 2, 0.1, mean, False))
        for mask in (None, randn(5, 5), randn(5, 5) > 0):
            torch.library.opcheck(operators.attention, (q, randn(2, 3, 5, 16), q, mask, None, 0.5, False, 0.0))

    def test_compile(self) -> None:
        compiled = torch.compile(partial(model, library=kernels), fullgraph=True)
        for length in (5, 9):  # the second length makes the shapes symbolic
            self.agree(compiled, partial(model, library=functional), *model_inputs(length))

    def test_autocast_gives_pytorchs_dtypes(self) -> None:
        x, target = randn(1, 1, 4, 8), torch.zeros(1, 4, 8, dtype=torch.int64, device=DEVICE)
        half = x.bfloat16()
        cases = {"softmax": (half, 1), "layer_norm": (half, (8,)), "cross_entropy": (half, target)}
        with torch.autocast(DEVICE, torch.bfloat16):
            for name, args in {**cases, "scaled_dot_product_attention": (x, x, half)}.items():
                self.assertEqual(getattr(kernels, name)(*args).dtype, getattr(functional, name)(*args).dtype, name)

    def test_what_is_unsupported_or_wrong_raises(self) -> None:
        x, wide, target = randn(4, 8), randn(4, 300), torch.arange(4, device=DEVICE)
        self.assertRaises(NotImplementedError, attention, wide, wide, wide)
        self.assertRaises(NotImplementedError, kernels.softmax, target, 0)
        self.assertRaises(ValueError, attention, x, x, x[:3])
        self.assertRaises(RuntimeError, attention, x, x, x, x)
        self.assertRaises(ValueError, kernels.layer_norm, x, (8,), randn(4))
        self.assertRaises(ValueError, kernels.cross_entropy, x, target[:3])
        slope = torch.autograd.grad(kernels.softmax(x, 1).square().sum(), x, create_graph=True)[0]
        self.assertRaises(RuntimeError, slope.sum().backward)
        if DEVICE == "cpu":  # on a GPU it is an assertion, which ends the process's use of the device
            self.assertRaisesRegex(RuntimeError, "outside", kernels.cross_entropy, x, target + 5)

    @unittest.skipIf(DEVICE == "cpu", "needs a GPU")
    def test_streams_and_graphs(self) -> None:
        ours, stream, graph = partial(model, library=kernels), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            inputs = model_inputs(200)
            torch.cuda._sleep(10**8)  # a kernel on another stream would run before its input is written
            self.agree(ours, partial(model, library=functional), *model_inputs(200))
            with torch.cuda.graph(graph, stream=stream):
                recorded = results(ours, inputs, {})
            inputs[0].data.normal_()
            expected = results(ours, inputs, {})
            graph.replay()
            torch.testing.assert_close(recorded, expected)

    @unittest.skipIf(DEVICE == "cpu", "needs a GPU")
    def test_attention_on_two_streams_at_once(self) -> None:
        for queries, keys in ((640, 640), (1, 8192)):
            calls = [[randn(b, 9, n, 64, dtype=torch.bfloat16) for n in (queries, keys, keys)] for b in (2, 5)]
            expected = [results(attention, inputs, {})[0] for inputs in calls]
            torch.cuda.synchronize()
            outputs = []
            for inputs in calls:
                with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
                    torch.cuda._sleep(10**8)  # both queues fill meanwhile
                    outputs.append([attention(*inputs) for _ in range(30)])
            torch.cuda.synchronize()
            for repeats, alone in zip(outputs, expected, strict=True):
                self.assertTrue(all(torch.equal(out, alone) for out in repeats))


if __name__ == "__main__":
    unittest.main()
