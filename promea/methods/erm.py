"""Empirical risk minimization (ERM): cross-entropy on the source domain."""

from torch import Tensor
from torch.nn import functional

from promea.methods.base import Batch, Method, NoOptions


class Erm(Method[NoOptions]):
    def loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.network(self.inputs(batch)), batch.labels)
