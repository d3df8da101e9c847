"""The form of `fx_fusion::attention_merge`."""

from dataclasses import dataclass
from typing import Generic

from fx_fusion._forms.common import Blend, Source
from fx_fusion._forms.form import Input, KernelForm, T


@dataclass(frozen=True)
class AttentionMerge(KernelForm, Generic[T]):
    """`x` is attention to some keys, and the blend has that to the others, and the log-sum-exps."""

    x: Input[T]
    blend: Blend[T]

    def as_source(self) -> tuple[T, Source[T]]:
        return self.x, Source(blend=self.blend)
