"""When a module that is marked for fusion may put its work off."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ...runtime._torch_private import autograd_context
from . import _folding
from ._before import Input, Output
from ._facts import Facts
from ._permits import Place, permit_for, running, settle
from ._placeholder import Permit, Placeholder
from ._plan import Plan
from ._straight import Listing, NotStraight, Watched

SCOPE = "_trainops_fusion"  # the attribute of a module that holds its `Scope`
_MOST_PLANS = 8  # of a module: for training, evaluation and other settings

# A module's path, and those of the modules that its output passes through.
Route = list[tuple[str, ...]]


class Scope:
    """Hooks that give out permits while, and only while, the module with the patterns is running.

    When it returns, every placeholder that is still there gets its value. Compiled graphs have no
    placeholders: `_compiler_pass.py` fuses them.
    """

    # The childless modules on the routes. Any other kind has been put there since.
    kinds: Sequence[type] = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.MaxPool2d)
    level = _folding.FUSED

    def __init__(self, module: nn.Module, routes: list[Route], level: int) -> None:
        self.routes, self.level = routes, level
        stops = (module.get_submodule(".".join(path)) for route in routes for path in route)
        self.kinds = tuple(dict.fromkeys(type(stop) for stop in stops if not _holds_routes(stop)))
        private.leave_hooks_uncounted(module, Scope)
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, prepend=True, always_call=True)
        module.__dict__[SCOPE] = self
        _Planner.install(module)

    def tap(self, module: nn.Module, at_input: bool) -> None:
        """Lets `module`, which comes before a layer, start a placeholder."""
        private.leave_hooks_uncounted(module, Scope)
        if at_input:
            module.register_forward_pre_hook(self.tap_input)
        else:
            module.register_forward_hook(self.tap_output)

    def enter(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling():
            self._give_permits(module)

    def leave(self, module: nn.Module, args: object, output: Any) -> Any:
        return None if torch.compiler.is_compiling() else self._settle(module, output)

    # The hooks of a compiled model's root run eagerly, and what they call would be compiled.
    @torch.compiler.disable
    def _give_permits(self, module: nn.Module) -> None:
        if private.has_global_hooks() or torch.is_inference_mode_enabled():
            return
        private.leave_hooks_uncounted(module, Scope)  # a pickle does not keep that
        _Planner.install(module)  # nor this
        context, owner, permits = autograd_context(), type(module).__name__, running.permits
        given, made = running.given[id(module)] = [], []
        for path, start in self.open_starts(module):
            given.append(id(start))
            permits[given[-1]] = Permit(path, owner, context, made)

    def open_starts(self, module: nn.Module) -> Iterator[tuple[tuple[str, ...], Any]]:
        """The path and first module of each route that nothing watches and that is unchanged."""
        clear: dict[tuple[str, ...], nn.Module | None] = {}
        for route in self.routes:
            for path in route:
                if path not in clear:
                    clear[path] = self._clear_stop(module, path)
                if clear[path] is None:
                    break
            else:
                yield route[0], clear[route[0]]

    def _clear_stop(self, module: nn.Module, path: tuple[str, ...]) -> nn.Module | None:
        if (stop := _at(module, path)) is None:
            return None
        is_known = type(stop) in self.kinds or _holds_routes(stop)
        return stop if is_known and not private.is_watched(stop, Scope) else None

    @torch.compiler.disable
    def _settle(self, module: nn.Module, output: Any) -> Any:
        given, made = running.given.pop(id(module), ((), []))
        for key in given:
            running.permits.pop(key, None)
        return None if output is None else settle(made, output)  # None after an exception

    def tap_input(self, convolution: Any, args: tuple[Any, ...]) -> Tensor | None:
        if torch.compiler.is_compiling() or len(args) != 1:
            return None
        permit = permit_for(convolution, x := args[0])
        return None if permit is None else self.input_for(convolution, x, permit)

    def input_for(self, convolution: Any, x: Tensor, permit: Permit) -> Tensor:
        is_forced = self.level == _folding.ALWAYS_FOLDED
        if x.dim() != 4 or not (convolution.training and x.numel() and (x.is_cuda or is_forced)):
            return x
        rows = _folding.count_rows(x, convolution.stride[0])
        if is_forced or _folding.wins(rows, x.shape[1], convolution.out_channels):
            return Placeholder.of(Input(permit, x, is_forced))
        return x

    def tap_output(self, module: nn.Module, args: object, output: Any) -> Tensor | None:
        if torch.compiler.is_compiling() or (permit := permit_for(module, output)) is None:
            return None
        return (
            Placeholder.of(Output(permit, output)) if output.is_cuda and module.training else None
        )


class _Planner(private.Detour):
    """Takes a scope's calls past its hooks, where its forward is straight."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._plans: list[tuple[Facts, Plan | None]] = []
        self._watched: Callable[[], Any] = lambda: None

    def choose(self, x: Any) -> Plan | None:
        # A checkpoint must save the same tensors twice, whichever way each call would take.
        if type(x) is not Tensor or autograd_context()[1] is not None or private.is_intercepted():
            return None
        for facts, plan in self._plans:
            if facts.hold():
                return plan
        watched = self._watched()
        if len(self._plans) == _MOST_PLANS or (
            watched is not None and private.is_watched(watched, Scope)
        ):
            return None
        try:
            self._plans.append(_plan(self.module()))
        except Watched as error:
            self._watched = weakref.ref(error.args[0])
            return None
        return self._plans[-1][1]


def _plan(root: nn.Module) -> tuple[Facts, Plan | None]:
    if private.is_watched(root, Scope):
        raise Watched(root)
    scopes = [(module, scope) for module in root.modules() if (scope := vars(module).get(SCOPE))]
    starts = {_at(module, route[0]) for module, scope in scopes for route in scope.routes}
    listing = Listing(starts | {m for m in root.modules() if hasattr(type(m), "_fusion")}, Scope)
    proxy: Any = weakref.proxy(root)  # so that no cycle keeps the model alive
    try:
        output = listing.of(proxy)
    except NotStraight:
        output = None
    listing.facts.seal()
    if output is None:
        return listing.facts, None
    called = [step.function for step in listing.steps]
    places: dict[nn.Module, Place] = {}
    for module, scope in scopes:
        if module in listing.facts.modules and module not in called:  # so its hooks will not run
            stops = [_at(module, path) for route in scope.routes for path in route]
            if any(stop not in listing.facts.modules for stop in stops):
                return listing.facts, None
            for path, start in scope.open_starts(module):
                is_plain = type(start) is nn.Conv2d and private.hooks_of(start) == [scope.tap_input]
                tap = scope.input_for if is_plain else None
                places[start] = Place(path, module.__class__.__name__, tap)
    return listing.facts, Plan(listing, output, places)


def _at(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        if (module := private.children(module).get(name)) is None:
            break
    return module


def _holds_routes(module: nn.Module) -> bool:
    return hasattr(type(module), "_fusion") or bool(private.children(module))
