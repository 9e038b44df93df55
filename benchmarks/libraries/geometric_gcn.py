"""PyTorch Geometric: a two-layer GCN that classifies the nodes of a graph of Cora's size."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected
from turns import finish, iterations

NODES, FEATURES, CLASSES = 2708, 1433, 7


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.dropout, self.second = GCNConv(FEATURES, 16), nn.Dropout(), GCNConv(16, CLASSES)

    def forward(self, graph: Data) -> torch.Tensor:
        return self.second(self.dropout(self.first(graph.x, graph.edge_index).relu()), graph.edge_index)


torch.manual_seed(0)
words, edges = (torch.rand(NODES, FEATURES) < 0.013).float(), to_undirected(torch.randint(NODES, (2, 5278)))
graph = Data(words, edges, y=torch.randint(CLASSES, (NODES,)), labelled=torch.arange(NODES) < 140)
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

for _epoch in iterations():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(graph)[graph.labelled], graph.y[graph.labelled]).backward()
    optimizer.step()
finish(*model.parameters())
