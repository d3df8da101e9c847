"""Our passes, and the ways to hand them to Inductor."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from fx_fusion import _sources
from fx_fusion._compiler import pipeline, safety_net, stack
from fx_fusion._compiler.inplace import inplace_map
from fx_fusion._compiler.saved_views import save_views_safely
from fx_fusion._config import Settings, current_settings
from fx_fusion._runtime import nvrtc
from fx_fusion._torch import inductor

BEFORE_AUTOGRAD, JOINT = "pre_grad_custom_pass", "joint_custom_post_pass"
PRE, POST = "post_grad_custom_pre_pass", "post_grad_custom_post_pass"
_OURS: dict[str, Callable[[Graph, Settings], list[pipeline.Outcome] | None]] = {
    BEFORE_AUTOGRAD: pipeline.fuse_for_training,
    JOINT: lambda graph, _: save_views_safely(graph),
    PRE: pipeline.fuse,
    POST: pipeline.finish,
}
Listener = Callable[[list[pipeline.Outcome]], None]


@dataclass(frozen=True)
class _Pass(inductor.GraphPass):
    """Runs the user's own passes, and then ours. Equal passes let repeated blocks share code."""

    hook: str | None  # with None, only the user's run
    settings: Settings
    theirs: tuple[Callable[..., Any], ...] = ()
    listener: Listener | None = None

    def __call__(self, graph: Graph, **context: Any) -> None:
        for each in self.theirs:
            inductor.run_pass(each, graph, context)
        outcomes = None
        with safety_net.under(graph, strict=self.settings.strict):
            outcomes = self.hook and stack.with_room(_OURS[self.hook], graph, self.settings)
        if self.listener and outcomes:
            self.listener(outcomes)

    def uuid(self) -> str | None:
        """None, which turns caching off, if one of the user's passes has no identity."""
        theirs = [getattr(each, "uuid", lambda: None)() for each in self.theirs]
        if not all(theirs):
            return None
        twins = sorted(f"{op}:{twin}" for op, twin in inplace_map().items())
        state = self.hook, _sources.digest(), self.settings, nvrtc.why_unavailable()
        return hashlib.sha256(str((state, theirs, twins)).encode()).hexdigest()


def options() -> dict[str, Any]:
    """The passes as Inductor options, with the config as it is now.

    For `torch.compile(model, options=...)`, and for AOTInductor's `inductor_configs`. Passes that
    are set in Inductor's own config keep running.
    """
    return hooks(current_settings(), {})


def hooks(
    settings: Settings, given: Mapping[str, Any], listener: Listener | None = None
) -> dict[str, Any]:
    """Each hook with our pass behind whatever `given`, or else Inductor's config, has there."""
    chained = {}
    for name in _OURS:
        present = given.get(name, getattr(inductor.config, name)) or ()
        chosen, theirs = settings, list[Any]()
        for each in present if isinstance(present, list | tuple) else (present,):
            if isinstance(each, _Pass):  # from `options()`
                chosen = each.settings
                theirs += each.theirs
            else:
                theirs.append(each)
        chained[name] = _Pass(name, chosen, tuple(theirs), listener)
    return chained


def are_among(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get(PRE), _Pass)


def without_ours(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each hook with only the user's own passes."""
    return {
        name: _Pass(None, each.settings, each.theirs) if each.theirs else None
        for name, each in hooks(current_settings(), given).items()
    }
