"""skorch: a small dense classifier on 1,000 rows of 20 features. An iteration is an epoch, with its validation."""

import skorch
import torch
from sklearn.datasets import make_classification
from torch import nn
from turns import finish, iterations

torch.manual_seed(0)
rows, labels = make_classification(1000, 20, n_informative=10, random_state=0)
layers = [nn.Linear(20, 10), nn.ReLU(), nn.Dropout(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 2), nn.Softmax(-1)]
net = skorch.NeuralNetClassifier(nn.Sequential(*layers), max_epochs=1, lr=0.1, iterator_train__shuffle=True, verbose=0)

for _epoch in iterations():
    net.partial_fit(rows.astype("float32"), labels)
finish(*net.module_.parameters())
