"""Kept until its importers use `config.layers`."""

from ..layers import OWN_OPTIONS as OWN_OPTIONS
from ..layers import flag_of as flag_of
from ..layers import json_or_text as json_or_text
from ..layers import option_name as option_name
