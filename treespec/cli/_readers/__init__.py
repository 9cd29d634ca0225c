"""What people type and save, found by its keys and column names. Nothing is evaluated."""

from treespec.cli._readers._costs import read_costs
from treespec.cli._readers._rates import read_rates
from treespec.cli._readers._trees import read_tree

__all__ = ["read_costs", "read_rates", "read_tree"]
