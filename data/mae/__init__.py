"""What train_mae_ipu.py reads and writes. All of it also runs on Python 3.8."""

from .. import former

former.keep_names(__name__, "mae_weights")
