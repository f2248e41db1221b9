"""When a module that is marked for fusion may put its work off."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import _torch_private as private
from ...runtime._torch_private import autograd_context, pytree
from . import _folding
from ._before import Input, Output
from ._placeholder import Permit, Placeholder, materialise

SCOPE = "_trainops_fusion"  # the attribute of a module that holds its `Scope`

# A module's path, and those of the modules that its output passes through.
Route = list[tuple[str, ...]]


class _Running(threading.local):
    """By a module's id: its permit, and for a scope's module what it has given out."""

    def __init__(self) -> None:
        self.permits: dict[int, Permit] = {}
        self.given: dict[int, tuple[list[int], list[Any]]] = {}


_running = _Running()


def permit_for(module: nn.Module, x: Any) -> Permit | None:
    permit = _running.permits.get(id(module))
    # An inference tensor does not count its changes, so none could be noticed.
    if permit is None or type(x) is not Tensor or x.is_inference() or private.is_transformed():
        return None
    return permit if permit.context == autograd_context() else None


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
        context, owner, permits = autograd_context(), type(module).__name__, _running.permits
        given, made = _running.given[id(module)] = [], []
        clear: dict[tuple[str, ...], nn.Module | None] = {}
        for route in self.routes:
            for path in route:
                if path not in clear:
                    clear[path] = self._clear_stop(module, path)
                if clear[path] is None:
                    break
            else:
                given.append(id(clear[route[0]]))
                permits[given[-1]] = Permit(route[0], owner, context, made)

    def _clear_stop(self, stop: Any, path: tuple[str, ...]) -> nn.Module | None:
        for name in path:
            if (stop := private.children(stop).get(name)) is None:
                return None
        is_known = type(stop) in self.kinds or _holds_routes(stop)
        return stop if is_known and not private.is_watched(stop, Scope) else None

    @torch.compiler.disable
    def _settle(self, module: nn.Module, output: Any) -> Any:
        given, made = _running.given.pop(id(module), ((), ()))
        for key in given:
            _running.permits.pop(key, None)
        alive = [placeholder for reference in made if (placeholder := reference()) is not None]
        if not alive or output is None:  # as after an exception
            return None
        values = {id(placeholder): materialise(placeholder) for placeholder in alive}
        if not any(id(leaf) in values for leaf in pytree.tree_leaves(output)):
            return None
        return pytree.tree_map(lambda leaf: values.get(id(leaf), leaf), output)

    def tap_input(self, convolution: Any, args: tuple[Any, ...]) -> Tensor | None:
        if torch.compiler.is_compiling() or len(args) != 1:
            return None
        if (permit := permit_for(convolution, x := args[0])) is None or x.dim() != 4:
            return None
        is_forced = self.level == _folding.ALWAYS_FOLDED
        if not convolution.training or not (x.is_cuda or is_forced) or not x.numel():
            return None
        rows = _folding.count_rows(x, convolution.stride[0])
        if is_forced or _folding.wins(rows, x.shape[1], convolution.out_channels):
            return Placeholder.of(Input(permit, x, is_forced))
        return None

    def tap_output(self, module: nn.Module, args: object, output: Any) -> Tensor | None:
        if torch.compiler.is_compiling() or (permit := permit_for(module, output)) is None:
            return None
        return (
            Placeholder.of(Output(permit, output)) if output.is_cuda and module.training else None
        )


def _holds_routes(module: nn.Module) -> bool:
    return hasattr(type(module), "_fusion") or bool(private.children(module))
