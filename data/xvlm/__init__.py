"""What train_xvlm.py reads and writes."""

from .. import former

former.keep_names(__name__, "xvlm_weights")
