"""Seeded random Relay graphs: convs among broadcasts, reductions, pads, slices and transposes."""

import random

from .relay_graphs import Net, relay


def shape_of(expr):
    return tuple(int(size) for size in relay.transform.InferTypeLocal(expr).shape)


def random_graph(seed, steps=9):
    rng = random.Random(seed)
    net = Net()
    values = [relay.var("data", shape=(rng.choice([1, 1, 2]), rng.choice([3, 8, 12]), 9, 10))]

    def axis(index):
        return index - 4 * rng.randrange(2)

    def conv(x, shape):
        groups = rng.choice([1, 1, 1, shape[1], 2 - shape[1] % 2])
        channels = groups * rng.choice([4, 8] if groups == 2 else [1]) if groups > 1 else 0
        channels = channels or rng.choice([5, 6, 8, 16, 24])
        options = dict(k=rng.choice([1, 3]), groups=groups, stride=rng.choice([1, 1, 2]))
        return net.conv(x, shape[1], channels, **options)

    def broadcast(x, shape):
        sizes = [size if rng.random() < 0.5 else 1 for size in shape][rng.randrange(5) :]
        operand = net.param(tuple(sizes))
        if rng.random() < 0.3:
            operand = relay.var(f"extra{len(values)}", shape=tuple(sizes))
        operands = rng.sample([x, operand], 2)
        return rng.choice([relay.add, relay.multiply, relay.subtract, relay.maximum])(*operands)

    def join(x, shape):
        other = rng.choice([v for v in values if shape_of(v) == shape])
        return x + net.conv(other, shape[1], shape[1], k=1)

    def gate(x, shape):
        axes = [axis(i) for i in rng.sample(range(4), rng.randint(1, 2))]
        reduce = rng.choice([relay.mean, relay.max, relay.sum])
        return x * relay.sigmoid(reduce(x, axes, keepdims=True, exclude=rng.random() < 0.2))

    def pad(x, shape):
        widths = [(0, 0), rng.choice([(0, 0), (0, 0), (1, 3)]), (1, 0), (rng.randrange(2), 1)]
        return relay.nn.pad(x, widths, rng.choice([0.0, 0.5]))

    def crop(x, shape):
        i = rng.randint(1, 3)
        first = rng.choice([0, shape[i] // 2, -shape[i], -1])
        return relay.strided_slice(x, [first], [1000], [rng.choice([1, 1, 2])], axes=[i])

    def concat(x, shape):
        i = rng.choice([1, 1, 2])
        other = net.conv(x, shape[1], rng.choice([4, 8]) if i == 1 else shape[1])
        return relay.concatenate(rng.sample([x, other], 2), axis(i))

    def split(x, shape):
        cuts = rng.choice([[shape[1] // 2], 2 - shape[1] % 2]) if shape[1] > 1 else 1
        return relay.split(x, cuts, axis(1))[0]

    def pool(x, shape):
        window = dict(
            strides=(rng.randint(1, 2),) * 2, padding=(1, 1), ceil_mode=rng.random() < 0.5
        )
        if rng.random() < 0.5:
            return relay.nn.max_pool2d(x, (3, 3), **window)
        return relay.nn.avg_pool2d(x, (3, 3), count_include_pad=rng.random() < 0.5, **window)

    def detour(x, shape):
        inside = relay.transpose(x, (0, 2, 3, 1)) + net.param((shape[1],))
        return relay.transpose(relay.nn.leaky_relu(inside, 0.1), (0, 3, 1, 2))

    def unary(x, shape):
        return rng.choice(
            [
                relay.nn.relu(x),
                relay.clip(x, -0.5, 0.5),
                x * relay.sigmoid(x),
                relay.nn.softmax(x, axis(rng.randrange(4))),
                relay.nn.bias_add(x, net.param((shape[1],)), axis(1)),
                relay.nn.prelu(x, net.param((shape[1],))),
                relay.nn.lrn(x, 3, alpha=0.5),
                relay.nn.upsampling(x, 2, 1),
                relay.transpose(x, (0, 1, 3, 2)),
            ]
        )

    moves = [
        conv,
        broadcast,
        broadcast,
        join,
        gate,
        pad,
        crop,
        concat,
        split,
        pool,
        detour,
        unary,
        unary,
    ]
    for step in range(steps):
        x = values[-1] if rng.random() < 0.85 else rng.choice(values)
        values.append((conv if step % 4 == 0 else rng.choice(moves))(x, shape_of(x)))
    mod, params = net.finish(relay.Tuple([values[-1], rng.choice(values[1:])]))
    used = {getattr(var, "name", None) or var.name_hint for var in mod["main"].params}
    return mod, {name: value for name, value in params.items() if name in used}
