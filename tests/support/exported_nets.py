"""One small network as three exporters would write it. All three hold the same weights."""

import numpy as np
from tvm import relay

from .relay_graphs import Net

STYLES = ("nchw", "transposed", "native")


def written_as(style, channels=16, size=8, blocks=2):
    """Residual blocks around a pool. "transposed" is NHWC with a transpose pair at every conv."""
    net = Net()
    layout = "NCHW" if style == "nchw" else "NHWC"

    def conv(x):
        weight = net.weight(channels, channels, 3, 3)
        if style == "native":
            name = weight.name_hint
            net.params[name] = np.ascontiguousarray(net.params[name].transpose(2, 3, 1, 0))
            weight = relay.var(name, shape=net.params[name].shape)
            y = relay.nn.conv2d(x, weight, padding=(1, 1), data_layout="NHWC", kernel_layout="HWIO")
        elif style == "transposed":
            y = net.conv(relay.transpose(x, (0, 3, 1, 2)), channels, channels, weight=weight)
            y = relay.transpose(y, (0, 2, 3, 1))
        else:
            y = net.conv(x, channels, channels, weight=weight)
        return relay.nn.bias_add(y, net.param((channels,), low=-0.1, high=0.1), layout.index("C"))

    sizes = {"N": 1, "C": channels, "H": size, "W": size}
    x = relay.nn.relu(conv(relay.var("data", shape=[sizes[axis] for axis in layout])))
    for block in range(blocks):
        if block == blocks // 2:
            x = relay.nn.max_pool2d(x, (2, 2), (2, 2), layout=layout)
        x = relay.nn.relu(conv(relay.nn.relu(conv(x))) + x)
    return net.finish(x)
