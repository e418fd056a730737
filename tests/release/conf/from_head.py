"""A user's rule with a prediction of its own. Stored runs hold its digest, so leave it as it is."""

from torch import nn

import fa_runner


class FromHead(fa_runner.PassRule):
    """Local losses, scored by the last tap's head and not by the output layer."""

    def head(self, site):
        self.last = nn.Linear(*site.shape, site.outputs)
        return self.last

    def objective(self, visit):
        return visit.task_loss(visit.prediction)

    def train(self, network, x, y):
        trace = network.run(x)
        network.backward(loss := network.loss(trace))
        return trace.output, loss

    def predict(self, network, x):
        *_, h = network.observe(x).activities.values()
        return self.last(h)
