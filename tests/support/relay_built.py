"""What Relay's compiler makes of a rewritten module."""

import tvm
from tvm import relay

from tvm_graph_tuner_ext.backends.relay.backend import transforms_in


def built_transforms(module):
    """The transforms left after all of TVM's own passes, none of them switched off."""
    with tvm.transform.PassContext(opt_level=3):
        return transforms_in(relay.optimize(module, "llvm")[0])
