"""What the server process of `tests.ranks` imports before it forks ranks with Transformer Engine's layers."""

import gc

from tests.emulation.transformer_engine import install

install()
gc.freeze()
