"""Reports as text for a terminal. They read the same with and without colour."""

from keelrack.cli.render.explanation import print_explanation, print_plans
from keelrack.cli.render.rack_map import print_rack_map
from keelrack.cli.render.status import print_status

__all__ = ["print_explanation", "print_plans", "print_rack_map", "print_status"]
