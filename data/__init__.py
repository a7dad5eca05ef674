"""Everything between users' files and a recipe's tensors. docs/developing.md has the map."""

from . import former

former.keep_modules(__name__)
