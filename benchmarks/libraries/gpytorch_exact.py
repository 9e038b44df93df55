"""GPyTorch: exact regression on 100 points, with an RBF kernel."""

import gpytorch
import torch
from turns import finish, iterations


class Regression(gpytorch.models.ExactGP):
    def __init__(self, points: torch.Tensor, heights: torch.Tensor) -> None:
        super().__init__(points, heights, gpytorch.likelihoods.GaussianLikelihood())
        self.level = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, points: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.level(points), self.kernel(points))


torch.manual_seed(0)
points = torch.rand(100)
heights = torch.cos(6 * points) + 0.2 * torch.randn(100)
model = Regression(points, heights).train()
evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

for _step in iterations():
    optimizer.zero_grad()
    loss = -evidence(model(points), heights)
    loss.backward()
    optimizer.step()
finish(*model.parameters())
