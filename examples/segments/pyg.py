"""PyTorch Geometric's top-k pooling and median aggregation, with a selection in place of each pair of sorts.

Run it with `python pyg.py`, after `pip install torch_geometric`. It checks one training step against the stock layers.
"""

import copy

import ferrostat.torch as ft
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv, TopKPooling
from torch_geometric.nn.aggr import MedianAggregation
from torch_geometric.nn.pool.select import SelectOutput, SelectTopK
from torch_geometric.utils import cumsum


class SegmentMedian(MedianAggregation):
    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        where = {"index": index, "segments": dim_size} if ptr is None else {"offsets": ptr}
        medians = ft.segment_median(x.movedim(dim, 0), fill_value=self.fill_value, **where)
        return medians.values.movedim(0, dim)


class SegmentTopK(SelectTopK):
    """For pooling by `ratio`, not by `min_score`. The nodes of each graph lie together, as in a `Batch`."""

    def forward(self, x: Tensor, batch: Tensor | None = None) -> SelectOutput:
        score = self.act((x * self.weight).sum(-1) / self.weight.norm())
        sizes = torch.tensor([len(x)], device=x.device) if batch is None else batch.bincount()
        kept = (self.ratio * sizes.to(x.dtype)).ceil() if self.ratio < 1 else sizes.clamp(max=int(self.ratio))
        k = int(kept.max())
        weights, nodes = ft.segment_topk(score, k, offsets=cumsum(sizes))
        wanted = torch.arange(k, device=x.device) < kept[:, None]
        nodes = nodes[wanted]
        return SelectOutput(
            nodes, len(x), torch.arange(len(nodes), device=x.device), len(nodes), weights[wanted]
        )


class Model(nn.Module):
    def __init__(self, ratio: float) -> None:
        super().__init__()
        self.convolution = SAGEConv(8, 16, aggr=MedianAggregation())
        self.pooling = TopKPooling(16, ratio)
        self.readout = MedianAggregation()

    def forward(self, graphs: Batch) -> tuple[Tensor, Tensor]:
        x = self.convolution(graphs.x, graphs.edge_index)
        x, _, _, batch, nodes, _ = self.pooling(x, graphs.edge_index, batch=graphs.batch)
        return self.readout(x, batch), nodes


def converted(stock: Model) -> Model:
    model = copy.deepcopy(stock)
    model.convolution.aggr_module, model.readout = SegmentMedian(), SegmentMedian()
    model.pooling.select = SegmentTopK(16, stock.pooling.ratio).to(stock.pooling.select.weight)
    model.load_state_dict(stock.state_dict())
    return model


def compare(device: str, ratio: float) -> list[dict[str, Tensor]]:
    """The output, the nodes kept and every gradient, of the stock model and of ours."""
    torch.manual_seed(0)
    sizes = torch.randint(1, 300, (40,)).tolist()
    graphs = [Data(torch.randn(n, 8, dtype=torch.float64), torch.randint(n, (2, 5 * n))) for n in sizes]
    batch, stock, results = (
        Batch.from_data_list(graphs).to(device),
        Model(ratio).to(device, torch.float64),
        [],
    )
    batch.x.requires_grad_()
    for model in (stock, converted(stock)):
        output, nodes = model(batch)
        inputs = {"x": batch.x, **dict(model.named_parameters())}
        gradients = torch.autograd.grad(output.square().sum(), list(inputs.values()))
        results.append({"output": output, "nodes": nodes, **dict(zip(inputs, gradients, strict=True))})
    return results


if __name__ == "__main__":
    theirs, ours = compare("cuda" if torch.cuda.is_available() else "cpu", 0.5)
    torch.testing.assert_close(ours, theirs)
    print(f"Both keep the same {len(ours['nodes'])} nodes, and give the same output and gradients.")
