"""A small ResNet in training, and an op that only the host can run."""

import numpy as np
from batch_norm_cases import F32, normal
from resnet import resnet

import hetu_bn as ht


class Training:
    def __init__(self, dtype=F32, **options):
        self.x, self.labels = ht.placeholder_op("x", dtype=dtype), ht.placeholder_op("labels")
        self.logits = resnet(self.x, blocks=1, widths=(8, 16))
        loss = ht.softmaxcrossentropy_sparse_op(self.logits, self.labels)
        loss = ht.reduce_mean_op(loss, [0])
        update = ht.optim.MomentumOptimizer(0.2).minimize(loss)
        groups = {"train": [loss, update], "test": [self.logits]}
        self.executor = ht.Executor(groups, seed=0, **options)
        self.feeds = {self.x: normal(8, 3, 12, 12), self.labels: np.arange(8)}

    def step(self):
        return self.executor.run("train", feed_dict=self.feeds)[0]

    def predict(self):
        return self.executor.run("test", feed_dict=self.feeds)[0].asnumpy()


class Square(ht.Op):
    def __init__(self, x):
        super().__init__(Square, [x])

    def infer_shape(self, input_shapes):
        return input_shapes[0]

    def gradient(self, output_grad):
        return [output_grad * self.inputs[0] * 2]

    def compute(self, input_vals, output_val, stream_handle=None):
        output_val[:] = input_vals[0].asnumpy() ** 2
